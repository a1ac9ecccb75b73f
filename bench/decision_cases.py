"""Model-labelled questions: a language model wrote each state and its right answer."""

TEAM = {
    "type": "choice",
    "instructions": "Which team should handle this message?",
    "criteria": {
        "billing": "charges, refunds and invoices",
        "shipping": "deliveries and parcels",
        "technical": "bugs and errors in the app",
        "account": "passwords and profile details",
    },
}
SECTION = {
    "type": "choice",
    "instructions": "Which section of a newspaper does this belong in?",
    "criteria": dict.fromkeys(["sport", "business", "science", "arts"]),
}
RATING = {
    "type": "score",
    "instructions": "How does the reviewer feel about the product?",
    "criteria": ["negative", "mixed or neutral", "positive"],
}
URGENCY = {
    "type": "score",
    "instructions": "How urgent is this?",
    "criteria": ["it can wait for months", "it is needed within days", "it is an emergency"],
}


def _noul(instructions):
    return {"type": "noul", "instructions": instructions}


CASES = (
    ("I was charged twice for the same order.", TEAM, "billing"),
    ("Could you send last month's invoice again?", TEAM, "billing"),
    ("You promised my money back and I still have not got it.", TEAM, "billing"),
    ("The tracking page has said 'in transit' for two weeks.", TEAM, "shipping"),
    ("The courier left my box at the wrong house.", TEAM, "shipping"),
    ("When will my order arrive?", TEAM, "shipping"),
    ("The app crashes whenever I open the camera.", TEAM, "technical"),
    ("Exporting a report gives error 500.", TEAM, "technical"),
    ("Since the update, the screen stays blank.", TEAM, "technical"),
    ("I forgot my password.", TEAM, "account"),
    ("I got married and want to change the surname on my profile.", TEAM, "account"),
    ("How do I use another email address to sign in?", TEAM, "account"),
    ("A goal in extra time sent the visitors to the final.", SECTION, "sport"),
    ("She broke the marathon record by eleven seconds.", SECTION, "sport"),
    ("Shares fell after the retailer cut its profit forecast.", SECTION, "business"),
    ("The two banks agreed to merge.", SECTION, "business"),
    ("The telescope found water vapour around a distant planet.", SECTION, "science"),
    ("Researchers mapped every neuron of a fly's brain.", SECTION, "science"),
    ("The gallery is showing her early watercolours.", SECTION, "arts"),
    ("The new staging of the opera opens on Friday.", SECTION, "arts"),
    ("It broke on the second day. A waste of money.", RATING, "0"),
    ("Loud, flimsy and slow. I sent it back.", RATING, "0"),
    ("I would not give this to my worst enemy.", RATING, "0"),
    ("The sound is good, but the battery is poor.", RATING, "1"),
    ("It is an ordinary kettle, no better or worse than others.", RATING, "1"),
    ("Some things I like and some I do not.", RATING, "1"),
    ("The best thing I have bought this year.", RATING, "2"),
    ("Works perfectly, and I have ordered a second.", RATING, "2"),
    ("I had doubts, but I love it.", RATING, "2"),
    ("Some day it would be nice to repaint the shed.", URGENCY, "0"),
    ("An idea for next year: a new logo.", URGENCY, "0"),
    ("No hurry at all, but the archive could be tidied.", URGENCY, "0"),
    ("Please send the slides by Thursday.", URGENCY, "1"),
    ("The printer's ink will run out this week.", URGENCY, "1"),
    ("We need the contract signed the day after tomorrow.", URGENCY, "1"),
    ("Smoke is coming out of the server room.", URGENCY, "2"),
    ("A man has collapsed and is not breathing.", URGENCY, "2"),
    ("Water is pouring through the ceiling right now.", URGENCY, "2"),
    ("This is the third time I write. It is a disgrace!", _noul("Is the writer angry?"), "yes"),
    ("Thanks for the quick help, all is well now.", _noul("Is the writer angry?"), "no"),
    ("Please end my subscription today.", _noul("Does the writer want to cancel?"), "yes"),
    ("I would like to renew for two years.", _noul("Does the writer want to cancel?"), "no"),
    ("You won a million! Send your card number to claim it.", _noul("Is this a scam?"), "yes"),
    ("Mum, I will be home at six.", _noul("Is this a scam?"), "no"),
    ("Lentils, rice, onions and spinach.", _noul("Is this meal vegetarian?"), "yes"),
    ("Roast chicken with potatoes.", _noul("Is this meal vegetarian?"), "no"),
    ("Je voudrais un billet pour Lyon.", _noul("Is this written in French?"), "yes"),
    ("I would like a ticket to Paris.", _noul("Is this written in French?"), "no"),
    ({"order": 17, "status": "delivered"}, _noul("Has the order arrived?"), "yes"),
    ({"order": 18, "status": "awaiting payment"}, _noul("Has the order arrived?"), "no"),
    ("Ann is older than Bo.", _noul("Is Bo younger than Ann?"), "yes"),
    ("The shop opens on weekdays only.", _noul("Is the shop open on Sunday?"), "no"),
    ("All 212 tests passed.", _noul("Did the test run succeed?"), "yes"),
    ("3 tests failed and 209 passed.", _noul("Did the test run succeed?"), "no"),
    ("Call me on 555 0134.", _noul("Does this contain a phone number?"), "yes"),
    ("Call me when you can.", _noul("Does this contain a phone number?"), "no"),
    ("The meeting was moved from Monday to Friday.", _noul("Is the meeting on Friday?"), "yes"),
    ("The meeting was moved from Friday to Monday.", _noul("Is the meeting on Friday?"), "no"),
)
