"""With this folder and the checkout on PYTHONPATH, each new Python has the pretend device."""

from tests.support import pretend

pretend.install()
