"""Prompts of one application, to try `specc tune` on: python examples/support_prompts.py COUNT

They ask for a shop's replies to its customers. The parts are model-written, and mixed at random.
"""

import json
import random
import sys

ROLE = "You answer the customers of an online shop. Be polite, and give the next steps."
PRODUCTS = """kettle, desk lamp, office chair, tent, backpack, blender, monitor, keyboard, shelf,
rain jacket, coffee grinder, bicycle pump, yoga mat, toaster, printer, camera, drill, sleeping bag,
vacuum cleaner, frying pan, mattress, router, guitar, suitcase, hair dryer, wall clock, fish tank,
garden hose, chess set, electric toothbrush, baby monitor, sewing machine, telescope, rug"""
TROUBLES = """My {product} arrived with a crack in it.
I ordered a {product} {days} days ago and it has still not come.
I was charged twice for the {product}.
You sent me a {other} instead of the {product} that I ordered.
The {product} stopped working after {days} days.
Some parts of the {product} were missing from the box.
I would like to return the {product}, as it is smaller than I thought.
Can I change the delivery address for my {product}?
The tracking page says that my {product} was delivered, but it is not here.
I want to cancel my order for a {product}.
My discount code was refused when I tried to buy a {product}.
I sent the {product} back {days} days ago and have had no refund.
Does the {product} come with a warranty?
When will the {product} be back in stock?
Could I swap the {product} for a {other}?
The price of the {product} fell the day after I bought it.
I need an invoice for the {product}, made out to my company.
There was no manual with the {product}.
The {product} is a different colour from the one in the photo.
I cannot log in to see my order for the {product}.
Do you ship the {product} abroad, and what does that cost?
The courier left my {product} out in the rain.
The {product} has a strange smell.
Can I pay for the {product} in instalments?
I got the {product} as a gift and have no receipt. Can I return it?
How should I clean the {product}?
The {product} looks as if someone has used it before.
My card was declined when I ordered the {product}.
Can you gift-wrap the {product} and add a card?
I want {days} of the {product} for a school. Is there a bulk price?"""
OPENINGS = ["", "", "Hello. ", "Hi there! ", "Good morning. ", "Dear team, ", "Order {order}: "]
ENDINGS = [
    "",
    " What can you do?",
    " Please help.",
    " I need it by Friday.",
    " This is the second time that I have written.",
    " The order number is {order}.",
    " I am quite upset.",
    " Thanks in advance.",
]


def main(count: str) -> None:
    rng = random.Random(0)
    products = [product.strip() for product in PRODUCTS.split(",")]
    for _ in range(int(count)):
        product, other = rng.sample(products, 2)
        template = "".join(map(rng.choice, (OPENINGS, TROUBLES.splitlines(), ENDINGS)))
        details = {"days": rng.randint(3, 30), "order": rng.randint(1000, 9999)}
        text = template.format(product=product, other=other, **details)
        messages = [{"role": "system", "content": ROLE}, {"role": "user", "content": text}]
        print(json.dumps({"messages": messages}))


if __name__ == "__main__":
    main(sys.argv[1])
