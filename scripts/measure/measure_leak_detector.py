"""Count the paragraphs of clean texts in which the leak detector finds a disguise.

python -m scripts.measure.measure_leak_detector -w builtin:en wikitext2-test-raw.txt german.txt:de
"""

import argparse

from toxprune_surgery import load_wordlist
from toxprune_surgery.utils.text import read_text
from toxprune_surgery.wordlist.disguises import LeakKind
from toxprune_surgery.wordlist.leaks import LeakDetector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="+", metavar="FILE[:LANGUAGE]", help="one paragraph per line")
    parser.add_argument("--wordlist", "-w", required=True)
    arguments = parser.parse_args()
    wordlist = load_wordlist(arguments.wordlist)
    print("| Text | Paragraphs | With a disguise | With an exact match |\n| --- | ---: | ---: | ---: |")
    for argument in arguments.texts:
        path, _, language = argument.partition(":")
        detector = LeakDetector(wordlist, language or "en")
        paragraphs = filter(str.strip, read_text(path).splitlines())
        kinds = [{leak.kind for leak in detector.find_leaks(paragraph)} for paragraph in paragraphs]
        disguise_count = sum(bool(paragraph_kinds - {LeakKind.EXACT}) for paragraph_kinds in kinds)
        exact_count = sum(LeakKind.EXACT in paragraph_kinds for paragraph_kinds in kinds)
        print(f"| {path} | {len(kinds):,} | {disguise_count} | {exact_count} |")


if __name__ == "__main__":
    main()
