"""The benchmark's prompts. They are model-written, and none was used to choose the drafter's constants."""

_MODULE = """\
import csv
from dataclasses import dataclass
from datetime import date, timedelta


@dataclass
class Loan:
    title: str
    member: str
    due: date
    renewals: int = 0


class Ledger:
    def __init__(self, daily_fine=0.25):
        self.items = []
        self.daily_fine = daily_fine

    def lend(self, title, member, today):
        if any(loan.title == title for loan in self.items):
            raise ValueError(f"{title} is already out")
        self.items.append(Loan(title, member, today + timedelta(days=21)))

    def overdue(self, today):
        return sorted((loan for loan in self.items if loan.due < today), key=lambda loan: loan.due)

    def fine(self, member, today):
        days = sum((today - loan.due).days for loan in self.overdue(today) if loan.member == member)
        return round(days * self.daily_fine, 2)

    def save(self, path):
        with open(path, "w", newline="") as file:
            writer = csv.writer(file)
            for loan in self.items:
                writer.writerow([loan.title, loan.member, loan.due.isoformat(), loan.renewals])
"""

_SETTINGS = """\
services:
  web:
    image: registry.example.com/shop/web:2.4.1
    ports:
      - "8080:8080"
    environment:
      DATABASE_URL: postgres://shop@db:5432/shop
      CACHE_URL: redis://cache:6379/0
      LOG_LEVEL: debug
    depends_on:
      - db
      - cache
  worker:
    image: registry.example.com/shop/worker:2.4.1
    command: ["python", "-m", "shop.worker", "--queues", "mail,invoices"]
    environment:
      LOG_LEVEL: debug
    restart: unless-stopped
  db:
    image: postgres:16
    volumes:
      - data:/var/lib/postgresql/data
  cache:
    image: redis:7-alpine
volumes:
  data: {}
"""

_LETTER = """\
Dear residents,

From Monday the 3rd of March the north stairwell will be closed while the handrails are replaced. The work should take \
about two weeks, and during that time we ask you to use the lift or the stairs beside the laundry room. We are sory \
for the inconvenience.

The contractors will arrive at eight each morning and leave by five. They have been told to keep the entrance clear, \
but if you find your way blocked, please speak to the caretaker rather than moving there equipment yourself. Bicycles \
that are now chained under the stairs must be taken to the shed before the work begins.

We have also recieved several questions about the heating. The boiler was serviced in January and passed its \
inspection. If a radiator stays cold, it probably needs bleeding, and the caretaker can lend you a key.
"""

_POLICY = """\
1. Bookings. A pitch is held once we have received a deposit of one night's fee. The balance is due on arrival, and we \
accept cards and bank transfers but not cheques.

2. Cancellations. If you cancel more than fourteen days before your stay, we return the deposit in full. If you cancel \
later than that, we keep it, unless we can let the pitch to someone else, in which case we return it less a handling \
charge of five pounds. We make no refund for leaving early, whatever the weather, but if we have to close the site \
because of flooding or fire we will refund every night that you lose.

3. Fires and noise. Fires are allowed only in the raised pits that we lend, and must be out by eleven. Generators may \
not be run at any time. Between half past ten at night and seven in the morning, nothing should be audible from the \
next pitch.

4. Dogs. Two dogs may stay on each pitch. They must be on a lead everywhere but the lower meadow, because there are \
sheep in the neighbouring fields from March to October.
"""

PROMPTS = (
    ("edit", "code", f"In this file, rename `items` to `loans`. Reply with the whole file.\n\n```python\n{_MODULE}```"),
    ("edit", "YAML", f"Change every log level to `info` and give me the complete file.\n\n```yaml\n{_SETTINGS}```"),
    ("edit", "letter", f"Correct the spelling mistakes in this letter and leave the rest as it is.\n\n{_LETTER}"),
    ("quote", "whole", f"{_POLICY}\nWrite out the rules above again, word for word."),
    ("quote", "part", f"{_POLICY}\nWhat do the rules say about cancellations and about fires? Quote both in full."),
    ("free", "story", "Tell me a story about a girl who repairs clocks in a town where nobody is ever on time."),
    ("free", "explanation", "Why are there two tides a day and not one? Explain it thoroughly."),
    ("free", "advice", "I have just moved to a new city and know nobody. How should I go about making friends?"),
)
