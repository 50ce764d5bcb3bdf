"""Request bodies. Types are strict, null means the default, and unknown fields are ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import MAX_LOGPROBS

MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_BREAKPOINTS = 16
MAX_TOOLS = 512
MAX_MESSAGES = 16384
MAX_PARTS = 32768  # content parts and tool calls, over all messages

# Options of other servers that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
Json = dict[str, Any]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class StreamOptions(Schema):
    include_usage: bool = False


class JsonSchema(Schema):
    schema_: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format.json_schema is missing", "response_format")
        return self.json_schema.schema_


class Addressed(Schema):
    model: str = ""


class GenerationBody(Addressed):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | Many[str] = []
    stop_token_ids: Many[int] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for name, harmless in UNSUPPORTED.items() if isinstance(body, dict) else ():
            if body.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported", name)
        return body


class CompletionBody(GenerationBody):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    cache_breakpoints: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MAX_BREAKPOINTS)


class Part(Schema):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    prompt_cache_breakpoint: Json | None = None


class FunctionCall(Schema):
    name: str
    arguments: str | Json = {}


class ToolCall(Schema):
    id: str = ""
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] = ""
    refusal: str = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None
    function_call: None = None  # the old form of a call, which must not be dropped in silence


def _check_tool(tool: Json) -> Json:
    """A tool stays as it came, because a template prints it whole."""
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise RequestError("only tools of type 'function', with a 'function' object, are supported", "tools")
    name = function.get("name")
    if not isinstance(name, str) or not name.strip() or set(name) & set("<>\n") or name != name.strip():
        raise RequestError("a tool needs a name, on one line and without < or >", "tools")
    if not isinstance(function.get("parameters") or {}, dict):
        raise RequestError("a tool's parameters must be a JSON schema object", "tools")
    return tool


class FunctionName(Schema):
    name: str


class NamedTool(Schema):
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Many[NamedTool] = Field(max_length=MAX_TOOLS)


class ToolSubset(Schema):
    allowed_tools: AllowedTools


class ChatBody(GenerationBody):
    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[Annotated[Json, AfterValidator(_check_tool)]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _limit_parts(cls, body: Any) -> Any:
        """Counts them before they are validated, which is slow enough to stall the streams."""
        messages = body.get("messages") if isinstance(body, dict) else None
        given = messages[:MAX_MESSAGES] if isinstance(messages, list) else ()
        lists = (m.get(key) for m in given if isinstance(m, dict) for key in ("content", "tool_calls"))
        if sum(len(parts) for parts in lists if isinstance(parts, list)) > MAX_PARTS:
            raise RequestError(f"the messages have over {MAX_PARTS} content parts and tool calls", "messages")
        return body


class TokenizeText(Addressed):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Addressed):
    tokens: Many[int]


# A body is a chat if it has messages, so that errors speak of the intended form alone.
_BY_FORM = Discriminator(lambda body: "[chat]" if isinstance(body, dict) and "messages" in body else "[text]")
_Chat = Annotated[ChatBody, Tag("[chat]")]
MatchBody = Annotated[_Chat | Annotated[CompletionBody, Tag("[text]")], _BY_FORM]
TokenizeBody = Annotated[_Chat | Annotated[TokenizeText, Tag("[text]")], _BY_FORM]
