import pytest

pytest.register_assert_rewrite("support.checks", "support.toy")
