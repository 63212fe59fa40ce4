"""A CPU's matrix products and convolutions. `tiling` lists the configs, and `writer` writes their loops."""
