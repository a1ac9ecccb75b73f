"""The inputs of the parity tests. After a change here, run make_reference.py again."""

AWKWARD = [
    "Hello, World! It's 9:41 and they'LL pay $1234567.89.",
    " leading and trailing ",
    "two  spaces,\ttabs\r\nand\n\n\nblank lines   ",
    "def f(x):\n    return {'a': [x ** 2]}  # done",
    "Café naïve Ångström İstanbul STRASSE ß cafe\u0301",
    "안녕하세요, 세계입니다",
    "नमस्ते दुनिया, यह परीक्षण है",
    "你好，世界。日本語のテキストです",
    "مرحبا بالعالم שלום Привет สวัสดี",
    "👩‍👩‍👧 🇳🇿 🙂🙂",
    "ﬁ ＡＢＣ ½ x² … no\u00a0break zero\u200bwidth soft\u00adhyphen \x07bell",
    "https://example.com/a_b?c=d&e=%20 ##hash " + "z" * 120,
    "x<s>a</s> b<think> <|im_end|>c <|eot_id|> [SEP] <mask> d",
]

SAME_IN_LLAMA_CPP = (0, 3, 7, 8)
"""Those of the above that llama.cpp's own tokenizers get right in every family."""

PROMPT = "The rain in the north is there and then it is not, and the other thing is the wind. " * 2

_PARAGRAPHS = [
    "Emma is a novel by Jane Austen, published in 1815. Its heroine, rich and sure of her own "
    "judgement, arranges other people's marriages and misreads nearly everyone, herself included.",
    "Emma Goldman was an anarchist writer and speaker who was deported from the United States in "
    "1919. She later described her disappointment with the Russian revolution in two books.",
    "A tide is the rise and fall of the sea caused by the pull of the Moon and the Sun. Most "
    "coasts see two high tides a day, and the range is greatest around the new and full moon.",
    "To make the dough, mix 500 g of flour with 350 g of water and let it rest for an hour. Add "
    "the salt and the starter, fold it every thirty minutes, and bake at 240 degrees.",
    "A hash table stores each key in the bucket that its hash selects. Lookups take constant time "
    "on average, provided that the table grows before collisions become common.",
    "The central bank left its rate at 4.25 per cent, saying that wages were still rising faster "
    "than output. Markets had expected a cut, and bond prices fell during the afternoon.",
]

PASSAGES = [
    "Yes",
    "Who wrote Emma?",
    *_PARAGRAPHS[:3],
    " ".join(AWKWARD[4:8]),
    AWKWARD[3],
    " ".join(_PARAGRAPHS * 2 + _PARAGRAPHS[:1]),  # These two come close to 512 WordPiece tokens.
    " ".join(_PARAGRAPHS[2:3] + _PARAGRAPHS[::-1] * 2),
]
SHORT_PASSAGES = PASSAGES[:5]
WITH_A_LONG_ONE = [*PASSAGES[:3], PASSAGES[7]]
"""The last has over 1,500 tokens in the tiny vocabularies."""

QUERIES = ["Who wrote Emma?", "why does the sea rise twice a day"]
