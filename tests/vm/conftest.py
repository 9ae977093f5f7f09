import os

import pytest

pytest.register_assert_rewrite("tests.vm.inside")

# These tests reconfigure Docker, install units and set the clock.
collect_ignore = [] if os.environ.get("ALLOCSCOPE_GUEST") else ["inside"]
