"""Click models: DLRM and DCNv2."""
