"""From what size a card is worth using. Smaller work is bound by launching kernels."""

CERTIFICATES_FROM = 500  # samples
