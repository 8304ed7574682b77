import pytest


@pytest.fixture
def ros():
    """Only for the files that run in a network of their own."""
    from tests.ros.robot import running_robot

    with running_robot() as node:
        yield node
