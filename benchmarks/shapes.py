"""The trainable variables' shapes of the benchmarked models."""

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    """161 tensors, 25.6M parameters."""

    def convolution(size: int, inputs: int, outputs: int) -> Shapes:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = convolution(7, 3, 64), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(1, channels, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, channels, width) + convolution(3, width, width)
            shapes += convolution(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (channels, 1000), (1000,)]


def encoder(layers: int = 6, width: int = 384) -> Shapes:
    """BERT's layout, by default at MiniLM's size: 100 tensors, 22.6M parameters."""

    def dense(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm = [(width,), (width,)]
    layer = (
        4 * dense(width, width) + norm + dense(width, 4 * width) + dense(4 * width, width) + norm
    )
    return [(30522, width), (512, width), *norm, *(layers * layer)]


def bert_base() -> Shapes:
    """With its token types and pooler: 199 tensors, 109.5M parameters."""
    return [*encoder(layers=12, width=768), (2, 768), (768, 768), (768,)]


def small() -> Shapes:
    """1000 tensors of 256."""
    return 1000 * [(256,)]


MODELS = {"resnet50": ("ResNet-50's shapes", resnet50), "encoder": ("MiniLM's shapes", encoder)}
