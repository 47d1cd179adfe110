"""This module parses clinical values as clinics write them.

Every word of a statement must be understood. Any other wording is an error, never a guess.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from dicom_node.settings.laboratory import Histology
from models.findings import Cytology, Zone

MISSING = (
    r"|-|--|\?|#?n ?a|#?n/a|nan|none|null|unknown"
    r"|not ?(done|tested|available|known|performed)|pending|missing"
)
MAX_STATEMENT_LENGTH = 400


def plain(written: str) -> str:
    """Return a statement in lower case, with its punctuation turned into spaces."""
    text = re.sub("[\u2010-\u2014\u2212]", "-", unicodedata.normalize("NFKC", written).casefold())
    text = re.sub(r"(?<=\d)[.,]0+$", "", text.strip())  # A spreadsheet writes 1 as 1.0.
    return " ".join(re.sub(r"(?<=\w)[-_](?=\w)|[()\[\].,:;]", " ", text).split())


def not_understood(written: str, advice: str) -> ValueError:
    return ValueError(f"{written[:80]!r} is not understood; write {advice}, or leave it empty")


@dataclass(frozen=True)
class Spellings[Value]:
    """A table of spellings parses one kind of value, and gives None for one that is stated as unknown."""

    advice: str
    """An error tells the user to write this instead."""
    patterns: Mapping[Value, str]
    """Each must match the whole of the plain text."""
    unknown: str = MISSING

    def __call__(self, written: str) -> Value | None:
        text = plain(written)
        for value, pattern in self.patterns.items():
            if re.fullmatch(pattern, text):
                return value
        if re.fullmatch(self.unknown, text):
            return None
        raise not_understood(written, self.advice)


def phrases(text: str, patterns: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Split a plain text into the longest phrases that the patterns match, and yield each kind and phrase.

    Where none matches, the kind is empty and the phrase is the rest of the text.
    """
    while text:
        matches = {kind: re.match(f"(?:{pattern})(?= |$)", text) for kind, pattern in patterns.items()}
        lengths = {kind: found.end() for kind, found in matches.items() if found}
        if not lengths or len(text) > MAX_STATEMENT_LENGTH:
            yield "", text
            return
        kind = max(lengths, key=lengths.__getitem__)
        yield kind, text[: lengths[kind]]
        text = text[lengths[kind] :].lstrip()


@dataclass(frozen=True)
class Diagnoses[Value]:
    """A table of diagnoses parses a pathologist's statement, which may name and deny several findings."""

    advice: str
    patterns: Mapping[Value, str]
    """The normal result comes first, and the others follow in rising order of concern."""
    benign: str
    """These findings are normal by themselves, and may accompany a lesion."""
    remarks: str
    """These phrases change no diagnosis."""
    inadequate: str
    other_statements: Spellings[Value]
    """These count only as a whole statement."""

    def __call__(self, written: str) -> Value | None:
        values = {str(value): value for value in self.patterns}
        normal, *lesions = values
        patterns = {name: self.patterns[value] for name, value in values.items()}
        finding = "|".join([*(patterns[name] for name in reversed(lesions)), _DENIED])
        patterns |= {
            "benign": self.benign,
            "inadequate": self.inadequate,
            "denial": rf"{_NO} ({finding})( (or|nor|and) ({finding}))*( {_SEEN})?",
            "remark": rf"{self.remarks}|with|and|[-+/&]",
        }
        text = " ".join(re.sub(r"(?<=[a-z])/(?=[a-z])", " / ", plain(written)).split())
        kinds = [kind for kind, _ in phrases(text, patterns)]
        found = [name for name in lesions if name in kinds]
        verdicts = [bool(found), normal in kinds, "inadequate" in kinds]
        # In "no AIS, HSIL", the denial may or may not reach the second finding.
        after_denial = kinds[kinds.index("denial") :] if "denial" in kinds else []
        if "" not in kinds and sum(verdicts) <= 1 and set(after_denial).isdisjoint(found):
            if found:
                return values[found[-1]]
            if "inadequate" in kinds:
                return None
            if normal in kinds or "benign" in kinds:
                return values[normal]
        return self.other_statements(written)


def _either(words: Collection[str]) -> str:
    return f"({'|'.join(words)})"


_NO = r"(no evidence of|negative for|without|free of|no)"
_SEEN = r"(is |are )?(seen|identified|present|detected|found)"
_DENIED = (
    r"(glandular|endocervical|endometrial)( cells?)? "
    r"(abnormalit(y|ies)|atypia|lesions?|neoplasia|involvement|component)"
    r"|(glandular|endocervical|endometrial|malignant) cells|(transformation zone|tz) component"
    r"|(stromal |micro ?)?invasion|invasive (disease|malignancy)|malignancy|atypia|dysplasia"
)
_SIL = r"(squamous intra ?epithelial lesions?|sil|lesion)"
_LSIL = rf"lg? ?sil|low grade( {_SIL})?"
_HSIL = rf"hg? ?sil|high grade( {_SIL})?"
_GLANDS = (
    r"((endocervical )?(gland|glandular|crypt) (involvement|extension)|involving (endocervical )?glands)"
)
_HPV_CHANGES = r"hpv (related |associated )?(changes?|effects?)|koilocyt(osis|es|ic atypia|ic changes?)"
_INADEQUATE = (
    r"(unsat(isfactory)?|inadequate|insufficient)( (sample|specimen|tissue))?( for (evaluation|diagnosis))?"
)

_CYTOLOGY_ADVICE = "NILM, ASC-US, LSIL, ASC-H, HSIL, SCC, AGC or AIS"
CYTOLOGY = Diagnoses[Cytology](
    _CYTOLOGY_ADVICE,
    {
        "NILM": rf"nilm|{_NO} intra ?epithelial lesions? (or|and|/) malignancy|normal|neg(ative)?"
        r"|within normal limits|wnl",
        "ASC-US": r"asc ?us|atypical squamous cells of undetermined significance"
        r"|borderline( changes?)? in squamous cells",
        "LSIL": rf"(low grade|mild) dyskaryosis|{_LSIL}",
        "ASC-H": rf"(asc ?h|atypical squamous cells)( -)? can ?not (exclude|rule out) (an? )?({_HSIL})"
        r"|asc ?h",
        "HSIL": rf"high grade( (moderate|severe))? dyskaryosis( (moderate|severe))?"
        rf"|(moderate|severe) dyskaryosis|{_HSIL}",
        "SCC": r"scc|(invasive )?(squamous (cell )?)?(carcinoma|cancer)",
        "AGC": r"(agc|agus|atypical (glandular|endocervical|endometrial)( cells)?)"
        r"( of undetermined significance)?( (nos|not otherwise specified|fn|favou?r neoplas(tic|ia)))?"
        r"|\? ?glandular neoplasia( of endocervical type)?|glandular (neoplasia|abnormality|atypia)"
        r"|borderline( changes?)? in endocervical cells"
        r"|(invasive )?((endocervical|endometrial|extrauterine) )?adenocarcinoma( nos)?",
        "AIS": r"ais|(endocervical )?adenocarcinoma in situ",
    },
    benign=r"reactive (cellular )?changes",
    remarks=_either(
        [
            _GLANDS,
            r"(satisfactory|adequate)( for evaluation)?|inflammation|atrophy",
            r"(endocervical|glandular|transformation zone) (cells|component) (present|absent)",
        ]
    ),
    inadequate=_INADEQUATE,
    other_statements=Spellings(_CYTOLOGY_ADVICE, {}),
)

_HISTOLOGY_ADVICE = "normal, LSIL, HSIL, cancer or not biopsied"
_CIN = r"(cin|cervical intra ?epithelial neoplasia)( grade)? ?"
_TO = r"( ?[-/] ?| to | )"
_CARCINOMA = r"(squamous (cell )?|adenosquamous |(endocervical )?adeno)?carcinoma"
HISTOLOGY = Diagnoses[Histology](
    _HISTOLOGY_ADVICE,
    {
        "normal": rf"{_NO} (cin|sil|dysplasia|intra ?epithelial (lesion|neoplasia))"
        rf"( (or|and|/) (cin|dysplasia|malignancy|carcinoma))*( {_SEEN})?|normal|neg(ative)?|cin ?0",
        "LSIL": rf"{_CIN}(1|i)|mild dysplasia|low grade (cin|dysplasia)|{_LSIL}",
        "HSIL": rf"{_CIN}((1|2|i|ii){_TO})?(2|3|ii|iii)\+?|hsil( or worse|\+)|(moderate|severe) dysplasia"
        rf"|high grade (cin|cgin|dysplasia)|{_HSIL}|cis|ais|({_CARCINOMA}|scc|cancer) in situ",
        "cancer": rf"((micro ?)?invasive )?(scc|(cervical )?cancer|{_CARCINOMA})",
    },
    benign=r"benign|((acute|chronic) )?cervicitis|(squamous )?metaplasia",
    remarks=_either([_GLANDS, _HPV_CHANGES, "inflammation"]),
    inadequate=_INADEQUATE,
    other_statements=Spellings(
        _HISTOLOGY_ADVICE, {"not biopsied": r"not biopsied|no biops(y|ies)( taken)?|biopsy not (taken|done)"}
    ),
)

_TYPE = r"(tz ?|transformation zone )?(type ?|t)?"
_ZONE = r"( tz| transformation zone)?"
ZONE = Spellings[Zone](
    "1, 2 or 3",
    {"1": rf"{_TYPE}(1|i){_ZONE}", "2": rf"{_TYPE}(2|ii){_ZONE}", "3": rf"{_TYPE}(3|iii){_ZONE}"},
)
AGE = Spellings[int]("whole years", {age: rf"0*{age}( \d+)? ?(y|yrs?|years?)?" for age in range(121)})
