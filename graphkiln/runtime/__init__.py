"""The .kiln format and its loader. Needs only NumPy and protobuf, and imports relatively."""
