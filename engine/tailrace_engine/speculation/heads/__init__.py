"""Draft heads, which draft from the hidden states of the model itself: MTP layers and EAGLE-3."""
