"""Exports the Keras sample. It needs tensorflow-cpu, keras and tf2onnx, in an environment of their own.

Keras writes each BatchNormalization as a Mul and an Add. The weights are random, and the statistics measured on noise.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
stack = [keras.Input((32, 32, 3), name="image"), layers.Rescaling(1 / 255)]
for channels in (8, 16):
    stack += [
        layers.Conv2D(channels, 3, activation="relu", bias_initializer="random_normal"),
        layers.BatchNormalization(momentum=0),
        layers.MaxPooling2D(),
    ]
head = [layers.Dense(16, activation="relu"), layers.BatchNormalization(momentum=0), layers.Dense(4)]
model = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), *head])
model(np.random.default_rng(0).uniform(0, 255, (32, 32, 32, 3)).astype(np.float32), training=True)
model.export(str(Path(__file__).with_name("keras.onnx")), format="onnx", verbose=False)
