"""The intermediate representation.

    sizes      bounded integer expressions, for shapes and indices alike
    expr       the value of one element
    loops      statements, and the stages and kernels made of them
    steps      what the host does in a run: launch, read a data-dependent size, branch, repeat
    tensor     how an operator's definition is written, and traced into steps
    graph      operator calls, functions and modules

`printer`, `verify` and `evaluate` serve all of them.
"""
