"""The build backend: that of setuptools, with TensorFlow added where the user has none."""

from typing import Any

import users_tensorflow
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if users_tensorflow.find() else [users_tensorflow.NEWEST]
