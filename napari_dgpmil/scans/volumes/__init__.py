"""Volume files and images (NIfTI, Analyze, NRRD, MetaImage) to scans."""
