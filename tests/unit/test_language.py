import sys
import unicodedata

import pytest

from sentmill.jobs.scoring.language import find_foreign_languages

ENGLISH = ["My parcel has not arrived yet", "How can I change my address?", "The app crashes when I log in"]
GERMAN = ["Mein Paket ist noch nicht angekommen", "Wie kann ich meine Adresse ändern?", "Die Rechnung ist zu hoch"]


def to_rows(texts):
    return [(text,) for text in texts]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (GERMAN, "German"),
        ([text.upper() for text in GERMAN], "German"),
        (["Mi paquete todavía no ha llegado", "¿Cómo puedo cambiar mi dirección?"], "Spanish"),
        (["Mon colis n'est pas encore arrivé", "Comment puis-je changer mon adresse ?"], "French"),
        (["Здравствуйте, я хотел бы вернуть этот товар"], "Russian"),
        (["我的包裹还没有到", "怎样修改我的iPhone地址"], "Chinese"),
        (["พัสดุของฉันยังไม่มา", "ฉันจะเปลี่ยนที่อยู่ได้อย่างไร"], "Thai"),
        (ENGLISH * 200 + GERMAN * 500, "German"),
    ],
)
def test_mostly_foreign_rows_are_identified(texts, expected):
    assert find_foreign_languages(to_rows(texts)) == [expected]


@pytest.mark.parametrize(
    "texts",
    [
        [],
        ENGLISH,
        GERMAN * 200 + ENGLISH * 500,
        ["Jürgen von der Heide", "María de los Ángeles Núñez", "Nguyễn Văn Hùng", "Иван Петрович Сидоров", "王小明"],
        ["NGUYỄN VĂN HÙNG", "joão pereira gonçalves"],
        ["Acme XR-200 Kaffeevollautomat 1450W", "Fujifilm FinePix Z20fd Digital Camera - Z20FDPK"],
        ["for (int i = 0; i < n; ++i) { sum += a[i]; }", "def get_item(self, key): return self._items[key]"],
        ["kubectl rollout undo deployment nginx", "BRCA1 mutant cells upregulate PARP in vitro"],
        ["3f2b9c1e-77aa-4e0b-9d11-5c0e8a7b6d21", "https://example.org/de/mein-konto/hilfe", "👍👍", "n/a", "ok"],
        ["Lorem ipsum dolor sit amet, consectetur adipiscing elit, sed do eiusmod tempor incididunt"],
        ["ok", "thanks", "refund", "great", "help", "no", "late", GERMAN[0], GERMAN[1]],
    ],
)
def test_english_names_code_and_ids_are_accepted(texts):
    assert find_foreign_languages(to_rows(texts)) == []


def test_another_script_is_foreign_even_if_its_language_is_unidentified():
    assert "a non-Latin script" in find_foreign_languages(
        to_rows(["Моя посылка ещё не пришла", "Как мне изменить свой адрес?"])
    )


def test_a_pair_is_foreign_if_either_text_is():
    assert find_foreign_languages(list(zip(ENGLISH, GERMAN, strict=True))) == ["German"]


def test_characters_that_cld2_rejects_raise_no_error():
    categories = {"Cc", "Cf", "Cs"}
    characters = [chr(code) for code in range(sys.maxunicode // 16) if unicodedata.category(chr(code)) in categories]
    rows = to_rows(f"{GERMAN[0]} {character} \uffff" for character in characters[:300])
    assert find_foreign_languages(rows) == ["German"]
