"""Every use of a private hook of Keras 3 or of tf-keras."""
