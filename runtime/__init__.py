"""What runs inside one device: its compiled programs, kernels, state and channels."""

__all__: list[str] = []
