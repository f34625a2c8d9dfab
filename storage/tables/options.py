"""Options that override the detection of a file's layout."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Quoting = Literal["auto", "csv", "none", "backslash", "sql"]

NO_DELIMITER = "none"
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    header: bool | None = Field(None, description="Whether the first row names the columns.")
    encoding: str | None = Field(None, description="Text encoding, such as utf-8 or cp1252. Default: detected.")
    delimiter: str | None = Field(None, description="One character, 'tab', or 'none'. Default: detected.")
    quoting: Quoting = Field(
        "auto",
        description="Quote marks enclose cells (csv) or are text (none); Spark's escapes (backslash); "
        "MySQL's and PostgreSQL's (sql).",
    )
    sheet: str | None = Field(None, description="The sheet of an .xlsx file, or the key of a JSON object's rows.")
    skip_rows: int = Field(0, ge=0, description="Lines to skip at the top of each file.")
    skip_footer: int = Field(0, ge=0, description="Rows to skip at the end of each file.")

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("use an encoding that Python knows, such as utf-8, utf-16 or cp1252") from None
        return encoding

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter is None or delimiter == NO_DELIMITER:
            return delimiter
        delimiter = _NAMED_DELIMITERS.get(delimiter.lower(), delimiter)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError("use one character, 'tab' or 'none'")
        return delimiter

    def get_read_options(self) -> dict[str, Any]:
        """Return only the `ReadOptions` fields, for a subclass that has others."""
        return self.model_dump(include=set(ReadOptions.model_fields))
