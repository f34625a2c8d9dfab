"""Which pairs of texts `dedupe` merges by default, with the default encoder. The pairs are model-labelled."""

import numpy as np
import pyarrow as pa
import pytest

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.kinds.deduplication.encoding import CalibratedEncoder
from sentmill.jobs.kinds.deduplication.pairs import judge_pairs
from sentmill.jobs.kinds.deduplication.spec import DeduplicationSpec
from sentmill.jobs.models import hub
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

THRESHOLD = DeduplicationSpec().threshold
# Longer than the encoder's limit.
TERMS = (
    "The supplier delivers the goods to the customer, who pays each invoice and reports any damage in writing. " * 20
)
CONFLICTS = [
    ("negation", "I can log in to my account", "I cannot log in to my account"),
    ("negation", "I can log in but I can't pay", "I can't log in but I can pay"),
    ("negation", "Ich kann mich anmelden", "Ich kann mich nicht anmelden"),
    ("different numbers", "Sony WH-1000XM4 wireless headphones", "Sony WH-1000XM5 wireless headphones"),
    ("different numbers", "Take two tablets a day", "Take 3 tablets a day"),
    ("different numbers", "The balance is -20 dollars", "The balance is 20 dollars"),
    ("different numbers", "Upgrade to version 2.1", "Upgrade to version 2.10"),
    ("different numbers", TERMS + "The fee is $50.", TERMS + "The fee is $500."),
    ("different codes", "Dell monitor U2720Q", "Dell monitor P2720Q"),
    ("different codes", "Apple iPhone 14 128GB", "Apple iPhone 14 Pro 128GB"),
    ("different names", "Robert Adam", "Robert Adams"),
    ("question", "My order is cancelled.", "Is my order cancelled?"),
    ("replaced words", "How do I center a <div>", "How do I center a <span>"),
    ("different names", "Dear Maria, your parcel has been shipped", "Dear Mario, your parcel has been shipped"),
    ("different names", "Take one Vitamin A tablet a day", "Take one Vitamin D tablet a day"),
    ("opposite words", "the meeting is on monday", "the meeting is on thursday"),
    ("opposite words", "Please refund $50 to my card", "Please refund €50 to my card"),
    ("opposite words", "How do I lock my card?", "How do I unlock my card?"),
    ("opposite words", "The patient has hypertension", "The patient has hypotension"),
    ("opposite words", "The payment was sent", "The payment will be sent"),
    ("swapped roles", "The dog chased the cat", "The cat chased the dog"),
    ("swapped roles", "Alice paid Bob", "Alice was paid by Bob"),
    ("swapped roles", "Delivery is due on 03/04/2024", "Delivery is due on 04/03/2024"),
    ("swapped roles", "Move money from checking to savings", "Move money to checking from savings"),
    ("swapped roles", TERMS + "The customer pays the supplier.", TERMS + "The supplier pays the customer."),
    ("replaced words", "send the contract to john for review", "send the contract to james for review"),
    ("replaced words", "The printer upstairs is out of paper", "The printer upstairs is out of toner"),
    ("replaced words", "Great service 👍", "Great service 👎"),
    ("replaced words", "Tôi muốn mua cái bàn", "Tôi muốn mua cái bán"),
    ("replaced words", TERMS + "Disputes go to arbitration.", TERMS + "Either party can cancel in writing."),
    ("added detail", "Your order has shipped", "Your order 58213 has shipped"),
    ("added detail", TERMS, TERMS + "The warranty covers water damage."),
    ("different codes", "Write to anna.k@example.com", "Write to anne.k@example.com"),
    ("different codes", "See https://example.com/item?id=abcdef", "See https://example.com/item?id=abcdeg"),
    ("different names", "Ann Lee", "Anne Lee"),
    ("different names", "Use the code QXZPLM today", "Use the code QXZPML today"),
    ("replaced words", "Portland OR", "Portland ME"),
    ("replaced words", "kristina johansson", "kristine johansson"),
    ("replaced words", "Prescribed hydroxyzine at bedtime", "Prescribed hydralazine at bedtime"),
    ("added detail", "New York University", "York University"),
    ("replaced words", "we chose plan a", "we chose plan b"),
    ("replaced words", "host web-a is down", "host web-b is down"),
    ("added detail", "Dose 1/2 tablet", "Dose 1-2 tablet"),
    ("added detail", "Sugar free gum", "Sugar gum"),
    ("unreadable words", "Please send the invoice to 陈静", "Send an invoice to 赵磊, please"),
    ("unreadable words", "Кошка спит на диване", "Собака спит на диване"),
]
DUPLICATES = [
    ("How do I reset my password?", "What is the way to reset my password?"),
    ("Please update my billing address", "please udpate my biling address!"),
    ("I haven't received my card", "I did not recieve my card"),
    ("I can't log in to my account", "I cannot login to my account"),
    ("Sony WH-1000XM4 wireless headphones", "Wireless Headphones, Sony WH1000XM4"),
    ("Please refund $1,200.00 to my card", "Please refund 1200 dollars to my card"),
    ("Delivery is due on March 3rd, 2024", "Delivery is due on 3 March 2024"),
    ("The dog chased the cat", "The cat was chased by the dog"),
    ("Alice and Bob signed the contract", "Bob and Alice signed the contract"),
    ("Flights from London to Paris", "Flights to Paris from London"),
    ("<p>Where is my parcel?</p>", "Where is my parcel?"),
    ("Acme Ltd, 12 Oak St.", "Acme Limited, 12 Oak Street"),
    ("Why isn't my card working?", "Why is my card not working?"),
    ("The meeting was moved to Friday", "RE: The meeting was moved to Friday"),
    ("Payment failed at checkout", "Payments failed at checkout"),
    ("The movie was great", "The film was great"),
    ("Café au lait, large", "Cafe au lait (large)"),
    ("Кошка спит на диване.", "кошка спит на диване!!"),
    ("สวัสดีครับ ยินดีต้อนรับ", "สวัสดีครับ, ยินดีต้อนรับ!"),
    (TERMS + "Thank you.", TERMS.replace("invoice", "invocie", 1)),
]


@pytest.fixture(scope="module")
def judge(shared_cache):
    snapshot = hub.download_model(DEFAULT_ENCODER)
    encoder = CalibratedEncoder(Model(snapshot, shared_cache / "prepared" / snapshot.name, Device("cpu", 1)))

    def judge_both_ways(*texts):
        first, second = encoder.encode(TextColumns(pa.array(texts))).values
        return judge_pairs(encoder, [texts, texts[::-1]], np.full(2, first @ second))

    return judge_both_ways


@pytest.mark.parametrize(("reason", "first", "second"), CONFLICTS, ids=lambda text: text[-30:])
def test_similar_texts_that_differ_in_meaning_are_not_merged(judge, reason, first, second):
    assert [(verdict.reason, verdict.score < THRESHOLD) for verdict in judge(first, second)] == [(reason, True)] * 2


@pytest.mark.parametrize(("first", "second"), DUPLICATES, ids=lambda text: text[-30:])
def test_near_identical_and_reworded_texts_are_merged(judge, first, second):
    verdicts = judge(first, second)
    assert all(THRESHOLD <= verdict.score < 1 for verdict in verdicts), verdicts


@pytest.mark.parametrize(
    "texts", [("😀😀", "😡😡"), ("???", "!!!"), ("今天天气很好", "今天天气很差"), ("Hello", "Please")]
)
def test_texts_without_readable_content_are_not_merged(judge, texts):
    assert all(verdict.score < THRESHOLD for verdict in judge(*texts))
