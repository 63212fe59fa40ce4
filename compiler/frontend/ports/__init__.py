"""The inputs and outputs of a library: their sizes, its state, and what a decoder or a classifier changes of them."""
