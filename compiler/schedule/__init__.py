"""From fused stages to the loop nests of kernels. A schedule is data, and is made in three steps:

    candidates(stage, target)    lists the small, frozen configs that are valid for the stage
    a chooser                    picks one, by default the one that its cost model prefers
    config.emit(builder, stage)  writes the loops

The report's sentence is printed from the config. `choice` has the first two steps, and `kernels` runs all three.
"""
