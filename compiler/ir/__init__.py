"""The intermediate representation.

    sizes      bounded integer expressions, for shapes and indices alike
    expr       the value of one element
    loops      statements, and the stages and loop functions made of them
    tensor     how an operator's definition is written, and traced into stages
    graph      operator calls, functions and modules
    program    what the host does in a run: launch kernels, branch, loop

`printer`, `verify` and `evaluate` serve all of them.
"""
