"""The headers of real batch scripts."""

import pytest

from support.headers import SERVICES, check_headers


@pytest.mark.parametrize("where", SERVICES, ids=min)
def test_each_is_accepted_with_its_request_unchanged(where):
    check_headers("sge", where)
