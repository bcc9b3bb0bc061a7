"""Ten objectives of classic control, each written to be read beside its paper."""
