"""Callbacks for training frameworks. Each module needs its framework, and `import fxnan` loads none of them."""
