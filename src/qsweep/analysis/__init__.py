"""Tables in, tables out: medians, fits and the paper's claims."""
