"""From files to arrays. Nothing here imports torch: the dry run needs the data too."""
