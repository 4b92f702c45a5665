import sys

import pytest

pytest.register_assert_rewrite("samples")

# These need what scripts/test-producers installs, and run when it names them.
collect_ignore = [
    "test_autoawq.py",
    "test_gptqmodel.py",
    "test_modelopt.py",
    "test_transformers.py",
]
if sys.version_info < (3, 11):
    collect_ignore.append("test_compressed_tensors.py")
