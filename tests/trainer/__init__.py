import pytest

pytest.register_assert_rewrite("tests.trainer.bert", "tests.trainer.training")
