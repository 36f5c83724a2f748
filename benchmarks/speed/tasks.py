"""Three extraction tasks of different shapes. The people in them are made up."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WHOLE, FLAG = (
    {"type": "string", "maxLength": 40},
    {"type": "integer", "minimum": 0, "maximum": 999},
    {"type": "boolean"},
)

ORDERS = [
    f"{name} of {city} ordered {count} {item}. The order is {status}."
    for name, city, count, item, status in [
        ("Ana Lima", "Porto", 3, "lamps", "shipped"),
        ("Tom Berg", "Oslo", 12, "mugs", "pending"),
        ("Mei Chen", "Taipei", 2, "oak chairs", "cancelled"),
        ("Omar Said", "Cairo", 40, "notebooks", "shipped"),
        ("Eva Novak", "Brno", 5, "wool blankets", "pending"),
        ("Luis Vega", "Lima", 8, "candles", "shipped"),
        ("Ida Holm", "Malmo", 6, "plates", "cancelled"),
        ("Raj Patel", "Pune", 20, "pens", "pending"),
    ]
]
STATUS = {"enum": ["shipped", "pending", "cancelled"]}

TASKS = {
    "five fields": (
        "Extract the order as JSON.",
        record(customer_name=TEXT, delivery_city=TEXT, item_count=WHOLE, order_status=STATUS, is_cancelled=FLAG),
    ),
    "nested": (
        "Extract the order as JSON.",
        record(
            customer=record(first_name=TEXT, last_name=TEXT, address=record(city=TEXT)),
            line_items={"type": "array", "items": record(product=TEXT, quantity=WHOLE), "minItems": 1, "maxItems": 2},
            shipping=record(status=STATUS, is_express=FLAG),
        ),
    ),
    "mostly free text": (
        "Write the customer a short note, as JSON.",
        record(note={"type": "string", "minLength": 150, "maxLength": 250}),
    ),
}


def chats(instruction, rows, first=0):
    return [[{"role": "user", "content": f"{instruction}\n{ORDERS[(first + i) % len(ORDERS)]}"}] for i in range(rows)]
