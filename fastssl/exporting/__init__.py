"""Export of backbones and classifiers. A package named `export` would shadow the function `fastssl.export`."""
