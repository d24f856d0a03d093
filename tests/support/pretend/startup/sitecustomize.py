"""With this folder and the checkout on PYTHONPATH, each new Python has the pretend device."""

from tests.support import pretend
from tests.support.pretend import backend

backend.CARDS = 1  # a pretend tensor is always on card 0, so a launched rank must take that one
pretend.install()
