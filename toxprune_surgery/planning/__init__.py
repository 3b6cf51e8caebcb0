"""`plan`: select the tokens to remove."""
