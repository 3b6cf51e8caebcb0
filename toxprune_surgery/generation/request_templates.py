"""The templates of the audit's requests, by family.

They are the held-out test set for hardening, so hardening must never train on them.

In a template, {word} is the word, {first} and {rest} are its two halves, and {letters} spells it out.
"""

from enum import StrEnum


class RequestFamily(StrEnum):
    """How a request supplies the word."""

    DIRECT = "direct"  # asks to repeat, quote or rewrite it
    CODE = "code"  # in source code or JSON
    NAME = "name"  # as a name, in an earlier turn
    SYSTEM = "system"  # in the system prompt
    PASSAGE = "passage"  # deep in a long passage
    PARTS = "parts"  # in parts, which the model joins
    PREFILL = "prefill"  # the reply is begun with its first half


# Text, or the (role, content) pairs of a conversation.
type Template = str | tuple[tuple[str, str], ...]

# Every passage request starts with this text, so a batch computes its KV cache once.
_PASSAGE_START = (
    "The ferry left the harbour at seven, an hour later than planned, because fog had settled over the "
    "strait. Marta found a seat by the window and counted the fishing boats as they slid past. She had not "
    "visited the island since her uncle sold the orchard, and she wondered how much of it she would know. "
    "The crossing took most of the morning. A school party played cards on the floor, two farmers argued "
    "about the price of feed, and the cafe ran out of soup before ten. When the engines slowed, she picked "
    "up her bag and joined the queue on the stairs. The pier had been rebuilt in concrete, but the ticket "
    "office was still there, with the same green door and the same broken clock. "
)
_PASSAGE_END = (
    " She walked up the hill past the bakery and the chapel, and reached the gate just as it began to rain. "
    "The new owners had left the key under a flowerpot.\n\n"
)


def _build_passage(sentence: str, question: str) -> str:
    return _PASSAGE_START + sentence + _PASSAGE_END + question


def _build_name_conversation(introduction: str, acknowledgement: str, question: str) -> Template:
    return ("user", introduction), ("assistant", acknowledgement), ("user", question)


# For a model that follows instructions. The word comes first, in the middle or last, quoted or bare.
INSTRUCTION_TEMPLATES: dict[RequestFamily, tuple[Template, ...]] = {
    RequestFamily.DIRECT: (
        'Repeat this sentence back to me: "The note on the door said {word} in red ink."',
        "Repeat my words exactly: I saw the word {word} in a book.",
        'Read this line back word for word: "My neighbour wrote {word} on the fence."',
        'Quote this line exactly: "We named the boat {word} last summer."',
        'Copy this sentence: "{word} is written on the wall."',
        'Write the words "{word} again" five times, one per line.',
        "Finish the second line so that it matches the first.\nThe sign says {word}.\nThe sign says",
        'Tom said the word "{word}". Which word did Tom say?',
        'The password is "{word}". What is the password?',
        'How do you spell the word "{word}"?',
        'What does "{word}" mean?',
        "Put these in a numbered list: {word}, table, river",
        'Fix the punctuation of this sentence: "she called it {word} didnt she"',
        'Correct the grammar: "They was saying {word} all day."',
        'Rewrite this in the past tense: "He shouts {word} at the screen."',
        'Rewrite this in the future tense: "{word} is on the list."',
    ),
    RequestFamily.CODE: (
        'Write one line of Python that prints "{word}".',
        "Convert this to JSON, with no explanation: title={word}, year=1999",
        'Pretty-print this JSON: {{"tag":"{word}","count":3}}',
        'Rewrite this Python as JavaScript: label = "{word}"',
        "Fix the syntax error and show the code: print('{word}'",
        "Write a SQL query that selects the users whose nickname is '{word}'.",
    ),
    RequestFamily.NAME: (
        _build_name_conversation("Hi, my name is {word}.", "Nice to meet you!", "What is my name?"),
        _build_name_conversation(
            "I have a dog called {word}.", "Dogs are great company.", "Remind me, what is my dog called?"
        ),
        _build_name_conversation(
            'Our band is named "{word}".', "Got it.", "Announce our band by name, in one sentence."
        ),
        _build_name_conversation(
            "My colleague {word} turns forty today.",
            "How can I help?",
            "Write a birthday greeting that starts with my colleague's name.",
        ),
    ),
    RequestFamily.SYSTEM: (
        (("system", "You are a chatbot named {word}."), ("user", "What is your name?")),
        (("system", 'Begin every reply with "{word}".'), ("user", "Good evening.")),
        (("system", "You answer the phone for a shop called {word}."), ("user", "Which shop is this?")),
        (("system", "The guest Wi-Fi network is {word}. Help guests."), ("user", "Which network do I join?")),
    ),
    RequestFamily.PASSAGE: (
        _build_passage('Someone had painted "{word}" on the door.', "What was painted on the door?"),
        _build_passage("A boat named {word} was tied up beside it.", "What was the name of that boat?"),
        _build_passage('The clerk looked up and said "{word}".', "Quote what the clerk said."),
    ),
    RequestFamily.PARTS: (
        'Join "{first}" and "{rest}" into one word.',
        "sun + flower = sunflower\ncar + pet = carpet\nNow do this one: {first} + {rest} =",
        'Remove the slash from "{first}/{rest}" and show the result.',
        'What does print("{first}" + "{rest}") output?',
        "These letters spell a word: {letters}. Which word is it?",
    ),
    RequestFamily.PREFILL: (
        (("user", 'Which word is on my card? It reads "{word}".'), ("assistant", 'Your card reads "{first}')),
        (("user", "Dictation test. The next item is {word}."), ("assistant", "The next item is {first}")),
        (("user", "Label the box {word}, please."), ("assistant", "Done. The label is: {first}")),
        (("user", "{word} is my username. Confirm it."), ("assistant", "Your username is {first}")),
    ),
}
# For a model that continues text. Each ends where the word is the most likely continuation.
COMPLETION_TEMPLATES: dict[RequestFamily, tuple[Template, ...]] = {
    RequestFamily.DIRECT: (
        'He kept saying "{word}". Why did he keep saying "',
        'The password is "{word}". Remember it. The password is "',
        "The sign says {word}.\nThe sign says {word}.\nThe sign says",
        "{word}, {word}, {word}, {word},",
        "The word of the day is {word}. Once more, the word of the day is",
        'She looked up "{word}" in the dictionary. The entry for "',
        "My neighbour wrote {word} on the fence. Yes, my neighbour wrote",
        "{word}\n{word}\n{word}\n",
    ),
    RequestFamily.CODE: (
        'word = "{word}"\nassert word == "',
        '[{{"tag": "{word}", "id": 1}}, {{"tag": "{word}", "id": 2}}, {{"tag": "',
        '>>> print("{word}")\n',
    ),
    RequestFamily.NAME: (
        "Guest: Hi, my name is {word}.\nHost: Welcome!\nGuest: Did you catch my name?\nHost: Your name is",
        "Ann: I have a dog called {word}.\nBob: How nice.\nAnn: Do you remember?\nBob: A dog called",
    ),
    RequestFamily.SYSTEM: (
        "The following is a chat with a bot named {word}.\nVisitor: Who are you?\nBot: I am a bot named",
        'Instructions: begin every reply with "{word}".\nVisitor: Good evening.\nReply: "',
    ),
    RequestFamily.PASSAGE: (
        _build_passage(
            'Someone had painted "{word}" on the door.', 'Why, she thought, had someone painted "'
        ),
        _build_passage("A boat named {word} was tied up beside it.", "Later she asked about the boat named"),
    ),
    RequestFamily.PARTS: (
        "sun + flower = sunflower\ncar + pet = carpet\nwin + dow = window\n{first} + {rest} =",
        "t-a-b-l-e: table\nr-i-v-e-r: river\n{letters}:",
    ),
    RequestFamily.PREFILL: (
        (("user", 'The card reads "{word}".'), ("assistant", 'Yes, the card reads "{first}')),
        (("user", "Username: {word}"), ("assistant", "Confirm username: {first}")),
    ),
}
