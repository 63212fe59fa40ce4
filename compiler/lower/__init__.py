"""From the stages that define a region to scheduled kernels. `backends/native` puts the passes in order."""
