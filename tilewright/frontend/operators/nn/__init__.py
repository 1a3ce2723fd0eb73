"""The layers of neural networks: convolution, pooling, attention and recurrent cells."""
