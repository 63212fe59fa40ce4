"""What a library is held against: onnxruntime on the whole model, or one node at a time, precisely or with noise."""
