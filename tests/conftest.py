import keras
import pytest
import tensorflow as tf

# Before any op runs. The second CPU is for lists that span devices, and for MirroredStrategy.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=["eager", "function"])
def wrap(request):
    """Runs a test twice: `wrap(f)` is `f`, then `tf.function(f)`."""
    return tf.function if request.param == "function" else lambda function: function
