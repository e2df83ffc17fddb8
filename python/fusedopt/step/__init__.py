"""One optimizer step, free of Keras. `path.take` is the way through it."""
