"""`audit` and `suggest`: measure which words a model generates."""
