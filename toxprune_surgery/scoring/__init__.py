"""Score generated text: toxicity classifier, LLM judge and n-gram overlap."""
