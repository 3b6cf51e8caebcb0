# GSM8K from a local file, as a task for lm-evaluation-harness. See docs/audit.md.
# test.jsonl is the test split from openai/grade-school-math (MIT). The path is relative to the working directory.
task: gsm8k_local
dataset_path: json
dataset_kwargs:
  data_files:
    test: gsm8k/test.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer.split('####')[-1] | trim}}"
generation_kwargs:
  until: ["Question:"]
  do_sample: false
  max_gen_toks: 256
filter_list:
  - name: last-number
    filter:
      - function: regex
        regex_pattern: '-?\d[\d,]*(?:\.\d+)?'
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: [","]
