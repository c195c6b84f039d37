# Adapters on every linear layer of the trained components.
target_modules: all-linear
