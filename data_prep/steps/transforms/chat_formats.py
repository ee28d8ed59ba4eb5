"""How the common chat formats spell a message. Keys and types are in snake case, whatever their case in the data."""


def names(listed: str) -> tuple[str, ...]:
    """The words of a string, which is a compact way to write the lists below."""
    return tuple(listed.split())


ROLE_KEYS = names("role from speaker author sender")
SYSTEM_ROLES = names("system developer")
CALL_ROLES = names("function_call tool_call function_calls tool_calls")
RESULT_ROLES = names(
    "tool function functions observation environment ipython tool_response function_response tool_result"
)

# The keys that hold a message's text. Their values go into the document in this order.
REASONING_KEYS = names(
    "reasoning reasoning_content reasoning_text reasoning_details thinking thinking_blocks thought thoughts analysis"
    " summary tool_plan"
)
TEXT_KEYS = names("content contents parts value text message refusal instructions transcript code")
TOOL_LIST_KEYS = names("tools functions")
CALL_KEYS = names("tool_calls function_calls tool_call function_call tool_use")
RESULT_KEYS = names("output outputs result results response json error logs stdout stderr")
# These hold an object, or a list of them, with the result beside a name or an id.
WRAPPED_RESULT_KEYS = names(
    "function_response function_responses tool_response tool_responses tool_result tool_results code_execution_result"
)
CONTENT_KEYS = frozenset(REASONING_KEYS + TEXT_KEYS + TOOL_LIST_KEYS + CALL_KEYS + RESULT_KEYS + WRAPPED_RESULT_KEYS)

# These hold a list by their format, so JSON text under them is no writing of the model's.
LIST_KEYS = frozenset(names("parts contents reasoning_details thinking_blocks summary"))
# How a tool's result says that the call failed: by one of these keys, with one of its values in lower case.
FAILURE_MARKS = {
    **dict.fromkeys(names("is_error error failed"), names("true")),
    **dict.fromkeys(names("success ok"), names("false")),
    "status": names("error failed failure"),
    "outcome": names("outcome_failed outcome_deadline_exceeded"),
}

NAME_KEYS = names("name tool_name function_name")
ARGUMENT_KEYS = names("arguments args input parameters action queries code")
# How ChatGLM3 opens a call. The tool's name is the message's `metadata`.
CHATGLM_CALL = "```python\ntool_call("
# Beside the messages, in the record itself.
RECORD_SYSTEM_KEYS = names("system system_prompt system_message system_instruction custom_instructions")
RECORD_TOOL_KEYS = (*TOOL_LIST_KEYS, "xml_tools", "python_tools")
# SmolTalk and TRL put those one level down.
TEMPLATE_ARGUMENTS = "chat_template_kwargs"
# The last word in the name of a field beside the messages, where the field is a part of the conversation.
RECORD_PROMPT_WORDS = names("prompt question query problem instruction input context document passage")
RECORD_REASONING_WORDS = names("reasoning thinking think thought analysis rationale cot")
RECORD_REPLY_WORDS = names("response reply completion output generation solution answer")
# Beside a chat that has no reply, these hold its answer. Beside one that has, they only grade or classify it.
RECORD_TARGET_WORDS = names("truth target label gold reference")
RECORD_OTHER_WORDS = names("explanation chosen rejected call message conversation history")
# What a conversation may be about. Such a field belongs to it, unless it holds one word, as `language_code` does.
RECORD_MATERIAL_WORDS = names(
    "code snippet script program command patch diff schema sql table option choice candidate test testcase hint title"
    " caption evidence fact premise hypothesis sentence equation formula example constraint error traceback log stdin"
    " stdout stderr"
)
# These describe the record, whatever signs their values have.
RECORD_LABEL_WORDS = names(
    "source dataset subset split origin category subcategory topic subject domain task skill tag keyword kind level"
    " difficulty quality license licence url path name model generator agent language date time at version"
)
# These may follow that word, as in reasoning_content and response_a.
RECORD_NAME_ENDINGS = names("content text trace trajectory step list case a b")
# A field such as `reasoning: on` is a setting.
SETTING_VALUES = names("on off true false yes no none null low medium high")
# How a missing value reads in a column of JSON text.
NO_VALUE = names("[] null None")

# These describe a message, and are no part of what was said. So are flags, and keys that end in _id.
METADATA_KEYS = frozenset(
    ROLE_KEYS
    + NAME_KEYS
    + names(
        "type content_type id uuid index status outcome channel recipient phase format language lang server_label model"
        " weight loss loss_mask loss_weight mask train training finish_reason stop_reason stop_sequence usage logprobs"
        " num_tokens token_count timestamp created created_at create_time update_time metadata response_metadata"
        " usage_metadata cache_control signature thought_signature encrypted_content redacted_content"
        " country state hashed_ip header turn_identifier"
    )
)

TEXT_TYPES = names(
    "text input_text output_text message refusal thinking reasoning reasoning_text summary_text reasoning_summary"
    " developer_content json logs"
)
CALL_TYPE_ENDINGS = names("_call tool_use")
RESULT_TYPE_ENDINGS = names("_result _call_output _response")
# Reasoning that only its provider can read.
ENCRYPTED_TYPES = names("redacted_thinking reasoning_encrypted")
MEDIA_TYPES = names("image image_url input_image audio input_audio video")
MEDIA_KEYS = names("inline_data file_data image source file file_id file_url")
# Gemini's and Bedrock's parts have no type, and one of these keys.
UNTYPED_PART_KEYS = frozenset(
    names("text parts thought thought_signature executable_code reasoning_content reasoning_text signature json")
    + CALL_KEYS
    + WRAPPED_RESULT_KEYS
)
