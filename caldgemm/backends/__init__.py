"""A back end drives devices through one vendor-neutral or vendor's interface."""
