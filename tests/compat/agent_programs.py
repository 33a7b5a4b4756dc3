"""Tool loops as the users of four SDKs write them. Only environment variables tell those where the server is."""

import asyncio
import json
import sys

QUESTION = "What is 1234 plus 4321?"


def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise RuntimeError(f"A client tried to reach {host!r}.")


sys.addaudithook(loopback_only)
calls = []


def add(a: int, b: int) -> str:
    """The sum of two numbers.

    Args:
        a: The first.
        b: The second.
    """
    calls.append([a, b])
    return str(a + b)


def outcome(answer):
    made, calls[:] = calls[:], []
    return {"calls": made, "answer": answer}


def program_openai(_):
    import openai
    from pydantic import create_model

    client = openai.OpenAI()
    tools = [openai.pydantic_function_tool(create_model("add", a=int, b=int))]

    def streamed(**request):
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    for way, ask in (("plain", client.responses.parse), ("streamed", streamed)):
        response = ask(model="adder", input=QUESTION, tools=tools)
        for _ in range(3):
            if found := [item for item in response.output if item.type == "function_call"]:
                results = [
                    {"type": "function_call_output", "call_id": c.call_id, "output": add(**json.loads(c.arguments))}
                    for c in found
                ]
                response = ask(model="adder", input=results, tools=tools, previous_response_id=response.id)
        yield way, outcome(response.output_text)


def program_anthropic(_):
    import anthropic

    request = {"model": "adder", "max_tokens": 1024, "tools": [anthropic.beta_tool(add)], "max_iterations": 4}
    for way, stream in (("plain", False), ("streamed", True)):
        messages = [{"role": "user", "content": QUESTION}]
        runner = anthropic.Anthropic().beta.messages.tool_runner(messages=messages, stream=stream, **request)
        yield way, outcome(runner.until_done().content[-1].text)


def program_openai_agents(_):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Adder", instructions="Use your tool.", tools=[function_tool(add)])

    async def both():
        plain = outcome((await Runner.run(agent, QUESTION)).final_output)
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return {"plain": plain, "streamed": outcome(result.final_output)}

    return asyncio.run(both())


def with_pydantic_ai(model):
    from pydantic_ai import Agent

    agent = Agent(model, instructions="Use your tool.", tools=[add])

    async def both():
        plain = outcome((await agent.run(QUESTION)).output)
        async with agent.run_stream_events(QUESTION) as events:
            *_, last = [event async for event in events]
        return {"plain": plain, "streamed": outcome(last.result.output)}

    return asyncio.run(both())


def program_pydantic_ai_on_responses(_):
    return with_pydantic_ai("openai:adder")


def program_pydantic_ai_on_messages(_):
    return with_pydantic_ai("anthropic:adder")
