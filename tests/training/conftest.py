import pytest


@pytest.fixture(autouse=True)
def one_device_unless_asked(request, use_devices):
    """Whole runs are quickest on one device. Step-level tests build their own meshes."""
    if "config" in request.fixturenames:
        use_devices(1)
