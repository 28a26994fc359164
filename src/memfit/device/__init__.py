"""All that differs between devices. No other part of memfit names a device type."""

from memfit.device.backends import HOST, META, Backend, allocated_bytes, available_bytes, backend_of

__all__ = ["HOST", "META", "Backend", "allocated_bytes", "available_bytes", "backend_of"]
