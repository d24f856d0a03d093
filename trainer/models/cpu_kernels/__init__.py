"""Optional C kernels for the dense blocks. Without them, the blocks use torch's ops."""
