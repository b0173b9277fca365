# Text of many kinds, written for lowbit by a language model. It shares nothing with the quality gate's passages.
# `documents` stand in for a source's own text, and give that text its openings. A list of turns is a chat.
# An instruction-tuned source answers the `prompts`.

documents:
- >-
  The Hanseatic League was a network of merchant guilds and market towns that dominated trade around the Baltic and the
  North Sea from the thirteenth century to the fifteenth. It had no standing army, no treasury and no fixed list of
  members. Its business was settled at irregular assemblies, usually held in Lübeck, the first of which met in 1356. The
  League kept four great trading posts abroad, in London, Bruges, Bergen and Novgorod, where its merchants lived under their
  own law. Furs, wax and grain travelled west; cloth, wine and salt travelled east. After a war with Denmark, the Treaty of
  Stralsund of 1370 marked the height of its power. The rise of territorial states and the competition of Dutch shipping
  brought a long decline, and only nine towns sent delegates to the last assembly in 1669.
- |
  import argparse
  import csv
  from collections import defaultdict
  from dataclasses import dataclass
  from datetime import date


  @dataclass(frozen=True)
  class Payment:
      account: str
      day: date
      cents: int

      @classmethod
      def from_row(cls, row):
          try:
              return cls(row["account"].strip(), date.fromisoformat(row["day"]), round(float(row["amount"]) * 100))
          except (KeyError, ValueError) as error:
              raise ValueError(f"bad row {row!r}: {error}") from error


  def monthly_totals(payments):
      """Return {(year, month): {account: cents}}, skipping refunds."""
      totals = defaultdict(lambda: defaultdict(int))
      for payment in payments:
          if payment.cents <= 0:
              continue
          totals[payment.day.year, payment.day.month][payment.account] += payment.cents
      return totals
- - Why is the sky blue, but sunsets are red?
  - >-
    Both come from the same effect. Air molecules scatter short wavelengths much more strongly than long ones, so blue light
    is thrown all over the sky, and that is what you see when you look away from the Sun. At sunset the light crosses far
    more air before it reaches you. Most of the blue has been scattered out along the way, which leaves the reds and oranges.
  - Then why isn't the sky violet?
  - >-
    Good question! Violet is scattered even more, but sunlight contains less of it, and our eyes are much less sensitive to
    it. The mixture that remains looks pale blue to us.
- >-
  La Loire est le plus long fleuve qui coule entièrement en France. Elle prend sa source au mont Gerbier-de-Jonc, en
  Ardèche, et se jette dans l'océan Atlantique après un parcours d'un peu plus de mille kilomètres. Son débit est très
  irrégulier : en été, de larges bancs de sable apparaissent, tandis que les crues d'hiver ont longtemps menacé les villes
  riveraines. C'est pourquoi des digues, que l'on appelle des levées, ont été construites dès le Moyen Âge. Jusqu'à
  l'arrivée du chemin de fer, des bateaux à fond plat y transportaient le vin, le sel et la pierre. Aujourd'hui, on vient
  surtout y visiter les châteaux, et il n'est pas rare de croiser des familles qui font tout le trajet à vélo.
- >-
  The city council voted 7-2 on Tuesday night to replace the aging water main beneath the downtown shopping district,
  approving a $14.6 million contract after more than three hours of public comment. Work is expected to begin in April and
  last about 18 months. Officials said the cast-iron pipe, laid in 1924, has burst eleven times in the past five years.
  Business owners urged the council to delay the project until after the summer, warning that many shops had not yet
  recovered from last year's road closures. According to a staff report, the average household's bill will rise by 4.5
  percent, or roughly $2.80 a month. The two members who opposed the measure said they wanted a second round of bids. A
  federal grant could cover up to a third of the cost, but a decision is not due before September.
- |
  **Theorem.** There is no rational number whose square is $2$.

  *Proof.* Suppose that $\sqrt{2} = p/q$, where $p, q \in \mathbb{Z}$ and $\gcd(p, q) = 1$. Then $p^2 = 2q^2$, so $p$ is even.
  Write $p = 2k$. Substituting gives $q^2 = 2k^2$, so $q$ is even too, which is a contradiction. $\square$

  **Exercise 3.2.** Let $f(x) = x e^{-x}$ for $x \ge 0$. Find its maximum, and evaluate
  \[ \int_0^\infty x e^{-x} \, dx . \]
  *Solution.* Since $f'(x) = (1 - x) e^{-x}$, the only critical point is $x = 1$, where $f(1) = \frac{1}{e} \approx 0.368$.
  Integrating by parts with $u = x$ and $dv = e^{-x} dx$, we obtain
  \[ \left[ -x e^{-x} \right]_0^\infty + \int_0^\infty e^{-x} \, dx = 0 + 1 = 1 . \]
  More generally, $\int_0^\infty x^n e^{-x} dx = n!$ for every integer $n \ge 0$, as induction on $n$ shows.
- |
  import { useEffect, useState } from "react";

  interface Item {
    id: number;
    title: string;
    done?: boolean;
  }

  export function ItemList({ query }: { query: string }) {
    const [items, setItems] = useState<Item[]>([]);
    const [error, setError] = useState<string | null>(null);

    useEffect(() => {
      const controller = new AbortController();
      fetch(`/api/items?q=${encodeURIComponent(query)}`, { signal: controller.signal })
        .then((response) => (response.ok ? response.json() : Promise.reject(new Error(response.statusText))))
        .then(setItems)
        .catch((e) => e.name !== "AbortError" && setError(e.message));
      return () => controller.abort();
    }, [query]);

    if (error) return <p className="error">{error}</p>;
    return <ul>{items.map((item) => <li key={item.id}>{item.title}</li>)}</ul>;
  }
- >-
  长江是中国最长的河流，全长约六千三百公里，发源于青藏高原，最后在上海附近注入东海。它流经十一个省级行政区，流域内居住着全国约三分之一的人口。
  自古以来，长江就是连接东西部的重要水道，沿岸的重庆、武汉和南京都因航运而兴起。中下游平原气候温和，雨量充足，盛产水稻和淡水鱼，所以被称为“鱼米之乡”。
  不过，随着工业的发展，水污染和过度捕捞等问题也越来越严重。为了恢复生态环境，有关部门从2021年起实行为期十年的禁渔。研究人员认为，
  虽然部分鱼类的数量已经开始回升，但要取得明显的效果，还需要更长的时间。
- |
  The ferry was late, and by the time it came the rain had soaked through her coat. She found a seat by the window and put the box on her knees.

  "You can't have that in here," said the ticket collector. "Animals go on the lower deck."

  "It isn't an animal."

  He looked at the holes that had been punched in the lid. "What is it, then?"

  "Seedlings," she said. "They were my father's." She hadn't meant to say the last part, and she turned quickly toward the glass, where there was nothing to see but her own face and, beyond it, the lights of the island going out one by one. The man stood there a moment longer. Then he clipped her ticket, walked away, and came back with two paper cups of tea. Neither of them spoke until the engines slowed.
- >-
  Photosynthesis takes place in two stages. In the light-dependent reactions, which occur in the thylakoid membranes of the
  chloroplast, water is split and oxygen is released, while the energy of absorbed photons is stored as ATP and NADPH. In
  the Calvin cycle, the enzyme RuBisCO attaches carbon dioxide to a five-carbon sugar, and the products are reduced to
  glyceraldehyde 3-phosphate. The overall equation is 6 CO2 + 6 H2O → C6H12O6 + 6 O2. Because RuBisCO also reacts with
  oxygen, particularly above 30 °C, some plants of hot climates, including maize and sugarcane, first concentrate CO2 in
  specialized cells. This so-called C4 pathway has evolved independently more than sixty times (see Figure 4.7).
- - |-
    This returns the wrong answer for the last element. Can you find the bug?

    ```python
    def search(values, target):
        low, high = 0, len(values) - 1
        while low < high:
            middle = (low + high) // 2
            if values[middle] == target:
                return middle
            if values[middle] < target:
                low = middle + 1
            else:
                high = middle - 1
        return -1
    ```
  - |-
    The loop stops as soon as `low == high`, so the last remaining candidate is never checked. Both bounds are inclusive, which means the condition should be:

    ```python
    while low <= high:
    ```

    With `values = [1, 3, 5]` and `target = 5`, the first pass sets `low = 2`, and your version then returns `-1`. In real code, consider `bisect.bisect_left`, which also runs in O(log n) time.
- >-
  Wer in Deutschland eine Wohnung mietet, muss in der Regel eine Kaution hinterlegen, die höchstens drei Kaltmieten betragen
  darf. Zur Miete kommen die Nebenkosten für Heizung, Wasser und Müllabfuhr hinzu, über die der Vermieter einmal im Jahr
  abrechnet. Beim Einzug sollte man gemeinsam ein Übergabeprotokoll erstellen, in dem alle Schäden und Zählerstände
  festgehalten werden. Außerdem ist man verpflichtet, sich innerhalb von zwei Wochen beim Bürgeramt anzumelden. In den
  großen Städten ist die Suche allerdings schwierig geworden, weil seit Jahren weniger gebaut wird, als nötig wäre. Viele
  Studierende ziehen deshalb in eine Wohngemeinschaft oder nehmen einen längeren Weg zur Hochschule in Kauf.
- |
  #include <stdlib.h>
  #include <string.h>

  typedef struct {
      unsigned char *data;
      size_t length, capacity;
  } buffer_t;

  /* Appends n bytes. Returns 0 on success, and -1 if memory runs out. */
  int buffer_append(buffer_t *b, const void *src, size_t n)
  {
      if (n > b->capacity - b->length) {
          size_t wanted = b->capacity ? b->capacity : 64;
          while (wanted - b->length < n) {
              if (wanted > (size_t)-1 / 2)
                  return -1;
              wanted <<= 1;
          }
          unsigned char *grown = realloc(b->data, wanted);
          if (grown == NULL)
              return -1;
          b->data = grown;
          b->capacity = wanted;
      }
      memcpy(b->data + b->length, src, n);
      b->length += n;
      return 0;
  }
- >-
  7. TERMINATION. (a) Either party may terminate this Agreement upon thirty (30) days' written notice if the other party
  commits a material breach and fails to cure it within that period. (b) Upon termination, the Licensee shall promptly
  return or destroy all Confidential Information, provided that it may retain such copies as applicable law requires.
  8. LIMITATION OF LIABILITY. IN NO EVENT SHALL EITHER PARTY BE LIABLE FOR INDIRECT, INCIDENTAL OR CONSEQUENTIAL DAMAGES,
  WHETHER IN CONTRACT OR IN TORT. Nothing in this Section limits liability for fraud or for personal injury. 9. GENERAL. If a
  court of competent jurisdiction holds any provision hereof to be unenforceable, the remaining provisions shall continue in
  full force and effect. No waiver is effective unless it is signed by the party against whom it is asserted.
- >-
  The emperor penguin (Aptenodytes forsteri) is the tallest and heaviest of all living penguins, and is endemic to
  Antarctica. Adults reach about 100 cm (39 in) in length and weigh from 22 to 45 kg (49 to 99 lb). The species was described
  in 1844, and its closest relative is the king penguin. It feeds mainly on fish, but also takes krill and squid, and has
  been recorded diving to depths of more than 500 m. It is the only penguin that breeds during the Antarctic winter. The
  female lays a single egg in May or June and returns to the sea, while the male incubates it on his feet for just over two
  months without eating. Since most colonies stand on sea ice, early break-up of the ice can cause the loss of a whole
  season's chicks, and the population is projected to decline sharply by the end of the century.
- >-
  El maíz fue domesticado hace unos nueve mil años en el sur de México, a partir de una hierba silvestre llamada teocintle.
  Con el paso de las generaciones, los agricultores fueron escogiendo las plantas que daban mazorcas más grandes, hasta
  obtener un cultivo que ya no puede reproducirse sin ayuda humana. Desde allí se extendió por todo el continente, y después
  de 1492 llegó a Europa, África y Asia. ¿Por qué tuvo tanto éxito? En primer lugar, porque rinde mucho y se adapta a climas
  muy distintos. Sin embargo, quienes lo adoptaron no siempre aprendieron a cocerlo con cal, como se hacía en América, y por
  eso en algunas regiones aparecieron enfermedades causadas por la falta de vitaminas.
- |
  -- Customers whose spending fell by more than half since last quarter
  WITH quarterly AS (
      SELECT o.customer_id,
             DATE_TRUNC('quarter', o.created_at) AS quarter,
             SUM(i.quantity * i.unit_price)      AS total
      FROM orders AS o
      JOIN order_items AS i ON i.order_id = o.id
      WHERE o.status NOT IN ('cancelled', 'refunded')
      GROUP BY 1, 2
  ), compared AS (
      SELECT *, LAG(total) OVER (PARTITION BY customer_id ORDER BY quarter) AS previous
      FROM quarterly
  )
  SELECT c.id, c.country, ROUND(100.0 * total / NULLIF(previous, 0), 1) AS percent
  FROM compared
  LEFT JOIN customers AS c ON c.id = compared.customer_id
  WHERE total < 0.5 * previous
  ORDER BY percent ASC
  LIMIT 50;
- - A shop sells pencils in packs of 12 for $3.60 and singly for $0.40. What is the least that 80 pencils can cost?
  - |-
    Let's work through it step by step.

    1. A pencil in a pack costs 3.60 / 12 = $0.30, so packs are cheaper.
    2. 80 = 6 × 12 + 8, so six packs leave 8 pencils to buy.
    3. Eight single pencils cost 8 × 0.40 = $3.20, which is less than a seventh pack.

    The total is 6 × 3.60 + 3.20 = 21.60 + 3.20 = **$24.80**.
- >-
  ok so update on the bike situation lol. took it to the shop like everyone said and turns out it wasn't the chain at all,
  the rear hanger was bent (prob from when it fell over at the station). $25 and ten minutes, shifts like new!! honestly
  kinda mad that I spent two weekends watching videos and messing with the limit screws 😅 anyway thanks to whoever
  suggested it, you guys are the best. EDIT: since a few people asked, it's a 2019 model w/ the stock 9-speed. And no, I'm
  not selling it. TL;DR if your gears skip no matter what you do, check the cheap part first.
- >-
  Байкал — самое глубокое озеро на Земле: его глубина достигает 1642 метров. Оно находится в южной части Восточной Сибири и
  содержит около пятой части всей поверхностной пресной воды планеты. В озеро впадает более трёхсот рек, а вытекает только
  одна — Ангара. Многие виды животных, которые здесь обитают, не встречаются больше нигде. Зимой Байкал покрывается таким
  прозрачным льдом, что сквозь него можно рассмотреть камни на дне. В последние годы туристов становится всё больше, поэтому
  учёные предупреждают, что без новых очистных сооружений качество воды у берегов будет ухудшаться.
- |
  use std::collections::HashMap;
  use std::io::{self, BufRead};

  #[derive(Debug, Default, Clone, Copy)]
  struct Summary {
      count: u64,
      sum: f64,
  }

  fn main() -> Result<(), Box<dyn std::error::Error>> {
      let mut stations: HashMap<String, Summary> = HashMap::new();
      for line in io::stdin().lock().lines() {
          let line = line?;
          let Some((name, value)) = line.split_once(';') else { continue };
          let entry = stations.entry(name.to_owned()).or_default();
          entry.count += 1;
          entry.sum += value.trim().parse::<f64>()?;
      }
      let mut sorted: Vec<_> = stations.into_iter().collect();
      sorted.sort_by(|a, b| a.0.cmp(&b.0));
      for (name, s) in &sorted {
          println!("{name}: {:.1}", s.sum / s.count as f64);
      }
      Ok(())
  }
- >-
  Iron deficiency is the most common cause of anemia worldwide. Patients typically present with fatigue, pallor and
  shortness of breath on exertion, although mild cases are often asymptomatic. A complete blood count shows a low hemoglobin
  concentration (below 12 g/dL in women, or 13 g/dL in men) with a reduced mean corpuscular volume. Serum ferritin is the
  most useful single test, but it is an acute-phase reactant and may be normal in the presence of inflammation. In older
  adults, occult gastrointestinal bleeding should be excluded. Oral ferrous sulfate remains the first-line treatment;
  nausea and constipation are frequent, and dosing on alternate days may improve both absorption and adherence. Intravenous
  iron is reserved for those with malabsorption, chronic kidney disease or an inadequate response after four to six weeks.
- |
  # Getting started

  Install the package, and create a configuration file:

  ```bash
  $ python3 -m venv .venv && source .venv/bin/activate
  $ pip install --upgrade -r requirements.txt
  $ cp config.example.yml config.yml
  ```

  | Option | Type | Default | Description |
  |--------|------|---------|-------------|
  | `port` | int | `8080` | The port to listen on |
  | `timeout` | float | `2.5` | Seconds before a request is abandoned |
  | `log_level` | string | `"info"` | One of `debug`, `info` or `error` |

  > **Note:** environment variables take precedence over the file.

  ## Troubleshooting

  - If you see `Permission denied`, check that the data directory is writable.
  - See [the FAQ](docs/faq.md) before you open an issue. Pull requests are welcome!
- >-
  日本では、四月に新しい年度が始まります。ちょうど桜の咲く時期と重なるため、入学式の写真には桜が写っていることが多いです。
  会社でも新入社員の研修が行われ、朝の電車はいつもより混雑します。六月になると、北海道を除くほとんどの地域が梅雨に入り、雨の日が一か月以上続きます。
  この雨は稲作には欠かせませんが、近年は短時間に激しく降ることが増えており、洪水や土砂災害への備えが課題となっています。
  スマートフォンで避難場所を確認しておくだけでも、いざという時に役立つでしょう。
- >-
  Revenue for the third quarter rose 8.2% year over year to $412.7 million, driven mainly by higher subscription volumes and
  partly offset by unfavorable exchange rates. Gross margin narrowed by 140 basis points to 61.3%. Operating expenses were
  $198.4 million, compared with $176.9 million a year earlier, and included a one-time restructuring charge of $9.1 million.
  Diluted earnings per share came to $0.47. As of September 30, the company held $1.05 billion in cash and equivalents
  against long-term debt of $600 million. Management lowered its full-year guidance, citing longer sales cycles in Europe.
  When interest rates rise, the present value of distant cash flows falls, which is why shares of fast-growing firms tend to
  react more sharply to such news than those of utilities or banks.
- - 'Extract the order as JSON: "Two large margherita pizzas and a lemonade, to be picked up at 7:30 pm. No basil on one."'
  - |-
    ```json
    {
      "items": [
        {"name": "margherita pizza", "size": "large", "quantity": 1, "notes": null},
        {"name": "margherita pizza", "size": "large", "quantity": 1, "notes": "no basil"},
        {"name": "lemonade", "quantity": 1}
      ],
      "delivery": false,
      "time": "19:30"
    }
    ```
- |
  package org.example.cache;

  import java.util.LinkedHashMap;
  import java.util.Map;
  import java.util.function.Function;

  /**
   * A cache that evicts the least recently used entry.
   *
   * @param <K> the type of the keys
   * @param <V> the type of the values
   */
  public final class LruCache<K, V> {
      private final Map<K, V> entries;

      public LruCache(final int capacity) {
          if (capacity <= 0) {
              throw new IllegalArgumentException("capacity must be positive: " + capacity);
          }
          this.entries = new LinkedHashMap<>(16, 0.75f, true) {
              @Override
              protected boolean removeEldestEntry(Map.Entry<K, V> eldest) {
                  return size() > capacity;
              }
          };
      }

      public synchronized V get(K key, Function<? super K, ? extends V> loader) {
          return entries.computeIfAbsent(key, loader);
      }
  }
- >-
  A Amazônia abriga a maior floresta tropical do mundo, e cerca de sessenta por cento dela fica no Brasil. As árvores
  devolvem à atmosfera uma enorme quantidade de água, que os ventos levam para o sul do continente. Por isso, o desmatamento
  não afeta apenas quem vive na região: ele também pode reduzir as chuvas de que dependem as plantações e as usinas
  hidrelétricas a milhares de quilômetros dali. Nas comunidades ribeirinhas, o barco ainda é o principal meio de transporte,
  e uma viagem até a cidade mais próxima às vezes leva dois ou três dias.
- >-
  The opera was first performed in Paris on 3 March 1875, and was not a success. Critics found the story immoral and the
  music obscure, and the theatre gave away tickets to fill the house. Its composer died three months later, at the age of
  36, believing that he had failed. A production in Vienna that October, for which the spoken dialogue was partly replaced
  with recitative, began its international career, and within ten years Carmen had been staged in London, New York and Saint
  Petersburg. It has since been recorded dozens of times and adapted for film, ballet and Broadway. Later writers have seen
  in it a bridge between the tradition of comic opera and the realism that took hold in Italy at the end of the century.
- |
  Lentil soup (serves 4)

  Ingredients:
  - 2 tbsp olive oil
  - 1 large onion, finely chopped
  - 3 cloves garlic, minced
  - 1 1/2 tsp ground cumin
  - 250 g (about 1 1/4 cups) red lentils, rinsed
  - 1.2 L vegetable stock
  - Juice of half a lemon

  1. Heat the oil in a heavy pot over medium heat, and cook the onion until soft, 6-8 minutes.
  2. Stir in the garlic and cumin. Add the lentils and stock, and bring to a boil.
  3. Cover and simmer for 20 minutes, stirring now and then so that nothing sticks.
  4. Blend until smooth, season to taste, and finish with the lemon. Leftovers keep for three days in the fridge.
- |
  #!/usr/bin/env bash
  set -euo pipefail

  keep="${KEEP_DAYS:-14}"
  target="/var/backups/$(date +%Y-%m-%d).tar.gz"

  if [[ $# -lt 1 || ! -d "$1" ]]; then
    echo "usage: $0 DIRECTORY" >&2
    exit 2
  fi

  tar --exclude='*.tmp' -czf "$target" -C "$1" .
  find /var/backups -name '*.tar.gz' -mtime "+$keep" -print0 | xargs -0 -r rm --

  # 2024-05-17T02:00:04Z INFO  backup started pid=48213
  # 2024-05-17T02:03:41Z WARN  file changed as we read it: ./db/wal/000000010000003A
  # 2024-05-17T02:07:19Z ERROR upload failed (attempt 2/5): connection reset by peer
- >-
  يُعدّ نهر النيل من أطول أنهار العالم، وقد قامت على ضفافه واحدة من أقدم الحضارات في التاريخ. كان الفيضان يأتي في صيف كل عام
  فيترك وراءه طبقة من الطمي تجعل الأرض صالحة للزراعة. وبعد بناء السد العالي أصبح من الممكن التحكم في المياه وتوليد الكهرباء،
  لكن المزارعين صاروا بحاجة إلى كميات أكبر من الأسمدة. ويعيش اليوم معظم سكان مصر في الوادي والدلتا.
- >-
  Is a person responsible for what they could not have avoided? Most of us are inclined to say no, and yet we blame the
  careless driver who happens to hit someone far more than the equally careless one who gets home safely. The difference
  between them is entirely a matter of luck. One response is to insist that the two are equally guilty, and that our feelings
  simply mislead us. Another is to accept that what we have done, and not merely what we intended, is part of who we are.
  Neither position is comfortable. If we subtract everything that lies outside our control, including our upbringing, our
  temperament and the situations we happen to face, it is not clear that anything would be left to praise or to blame.
- - Please write a short, polite email to move tomorrow's meeting to Friday.
  - |-
    Subject: Moving tomorrow's meeting

    Hello everyone,

    I'm sorry for the short notice, but I need to reschedule tomorrow's meeting. Would Friday at 10:00 a.m. work for you? If not, let me know a time that does, and I'll send a new invitation.

    Thank you for your understanding.

    Best regards,
    [Your name]
  - Can you translate it into Italian?
  - |-
    Oggetto: Spostamento della riunione di domani

    Buongiorno a tutti,

    mi scuso per il poco preavviso, ma devo spostare la riunione di domani. Vi andrebbe bene venerdì alle 10:00? In caso contrario, fatemi sapere quando siete disponibili e invierò un nuovo invito.

    Grazie per la comprensione.
- |
  package worker

  import (
  	"context"
  	"fmt"
  	"sync"
  )

  // Run calls handle for every job, on n goroutines, and returns the first error.
  func Run(ctx context.Context, jobs <-chan string, n int, handle func(string) error) error {
  	var wg sync.WaitGroup
  	errs := make(chan error, n)
  	for i := 0; i < n; i++ {
  		wg.Add(1)
  		go func() {
  			defer wg.Done()
  			for job := range jobs {
  				if ctx.Err() != nil {
  					return
  				}
  				if err := handle(job); err != nil {
  					errs <- fmt.Errorf("job %q: %w", job, err)
  					return
  				}
  			}
  		}()
  	}
  	wg.Wait()
  	close(errs)
  	return <-errs
  }
- >-
  The Golden Gate Bridge spans the strait that connects San Francisco Bay to the Pacific Ocean. Construction began on January
  5, 1933, and the bridge opened to traffic in May 1937, at a cost of about $35 million. Its main span of 4,200 feet (1,280
  m) was the longest of any suspension bridge until 1964. The two towers rise 746 feet above the water, and each main cable
  is made of 27,572 parallel wires. A safety net that was hung beneath the deck saved nineteen workers, although eleven others
  were killed. The Navy had wanted the structure painted with black and yellow stripes, so that ships could see it in fog.
  Today it carries U.S. Route 101 and State Route 1, and is crossed by around 110,000 vehicles a day.
- >-
  भारत में मानसून आम तौर पर जून की शुरुआत में केरल पहुँचता है और जुलाई तक पूरे देश में फैल जाता है। देश की लगभग आधी खेती इसी
  बारिश पर निर्भर है, इसलिए किसान हर साल इसका बेसब्री से इंतज़ार करते हैं। अगर बारिश कम हो तो फसल खराब हो जाती है और चीज़ों के दाम बढ़ जाते हैं।
- >-
  Abstract. We study whether short daily exercises improve the retention of vocabulary in adult learners. Participants (N =
  248, mean age 34.1, SD = 9.6) were randomly assigned to spaced or massed practice, with total study time held constant.
  After eight weeks, the spaced group recalled significantly more items (M = 71.4% vs. 58.9%; t(246) = 5.12, p < .001, d =
  0.65). The effect did not depend on age or prior knowledge. These results are consistent with earlier work [3, 7-9],
  although our sample was self-selected, and attrition was higher in the control condition. We discuss the implications for
  the design of courses, and propose directions for future research. Keywords: memory; second-language acquisition; spacing.
- |
  <!DOCTYPE html>
  <html lang="en">
  <head>
    <meta charset="utf-8">
    <meta name="viewport" content="width=device-width, initial-scale=1">
    <title>Opening hours | Town library</title>
    <style>
      body { margin: 0 auto; max-width: 48rem; font: 16px/1.5 system-ui, sans-serif; color: #222; }
      nav a:hover, nav a.active { border-bottom: 2px solid #0a66c2; }
      @media (max-width: 600px) { nav { display: flex; flex-direction: column; } }
    </style>
  </head>
  <body>
    <nav><a href="/">Home</a> <a class="active" href="/hours.html">Hours</a></nav>
    <form action="/search" method="get">
      <label for="q">Find a book</label>
      <input id="q" name="q" type="text" placeholder="Title or author" required>
      <button type="submit">Search</button>
    </form>
    <footer>&copy; 2023. All rights reserved.</footer>
  </body>
  </html>
- >-
  The visitors took the lead in the 12th minute, when a corner was headed in at the near post, and they might have had a
  second before half-time but for a fine save. The home side, who had lost their previous four league matches, changed to a
  back three after the break and equalised from the penalty spot on the hour. With the game heading for a draw, a substitute
  making only his third appearance of the season curled in the winner from 25 yards. The 2–1 victory lifts them to 15th in
  the table, three points clear of the relegation zone with six games to play. They travel to the champions on Saturday,
  where they have not won since 1998, and will be without their captain, who was shown a fifth yellow card.
- >-
  한글은 1443년에 만들어진 문자로, 자음과 모음을 모아서 한 글자씩 적는다. 그 전에는 한자를 빌려 썼기 때문에 일반 백성이 글을 배우기가 매우
  어려웠다. 기본 자음은 소리를 낼 때의 입과 혀의 모양을 본떠 만들었으며, 원리가 간단해서 외국인도 며칠이면 읽는 법을 익힐 수 있다.
  오늘날 한국에서는 매년 10월 9일을 한글날로 정하여 기념하고 있다.
- |
  class RetryError(Exception):
      """Raised when every attempt has failed."""


  class Client:
      _default_headers = {'Accept': 'application/json'}

      def __init__(self, session, retries=3, backoff=0.5, **kwargs):
          super().__init__()
          self._session = session
          self.retries = retries
          self.backoff = backoff
          self.headers = dict(self._default_headers, **kwargs.pop('headers', {}))
          if kwargs:
              raise TypeError('unexpected arguments: %s' % ', '.join(sorted(kwargs)))

      def __repr__(self):
          return '<%s retries=%d>' % (type(self).__name__, self.retries)

      async def get(self, path, params=None):
          # Server errors may be temporary, so wait longer after each one.
          for attempt in range(self.retries + 1):
              response = await self._session.get(path, params=params, headers=self.headers)
              if response.status < 500:
                  return await response.json()
              elif attempt < self.retries:
                  await asyncio.sleep(self.backoff * 2 ** attempt)
          raise RetryError(path)
- - |-
    Which of the following is the best conductor of electricity?
    A. Glass
    B. Silver
    C. Rubber
    D. Pure water
  - >-
    The answer is B. Silver has the highest electrical conductivity of any metal, because its outer electrons move very
    freely. Glass and rubber are insulators, and pure water conducts poorly since it has almost no dissolved ions.
- |
  The orchard keeps no calendar,
  Yet knows the very day
  To loose the apple from the bough
  And give the leaves away.

  And I, with all my clocks and lists,
  Am startled every year
  To find the swallows gone again,
  The frost already here.
- >-
  In October 1805 the British fleet met the combined fleets of France and Spain off Cape Trafalgar. Outnumbered by
  thirty-three ships of the line to twenty-seven, it attacked in two columns at right angles to the enemy, and so was exposed
  to heavy fire for almost an hour before it could reply. Once the line had been broken, however, the leading allied ships
  were unable to turn back in the light wind. By late afternoon eighteen had been captured or destroyed, and the British had
  lost none, though their commander was mortally wounded. Many of the prizes sank in the storm that followed. The battle had
  little immediate effect on the war on land, where Austria was defeated six weeks later, but it was not forgotten by either side.
- |
  apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: web
    labels: {app: web, tier: frontend}
  spec:
    replicas: 3
    template:
      spec:
        containers:
          - name: server
            image: nginx:1.25.3
            ports:
              - containerPort: 80
            resources:
              limits:
                cpu: 500m
                memory: 256Mi
  ---
  id,date,region,units,price,returned
  10482,2022-11-03,north,17,249.90,false
  10483,2022-11-03,west,4,1075.00,true
  10484,2022-11-05,south,63,18.45,false
- >-
  Hà Nội nằm bên bờ sông Hồng và đã là kinh đô trong nhiều thế kỷ. Buổi sáng, người dân thường ăn phở ở những quán nhỏ trên
  vỉa hè trước khi đi làm. İstanbul, iki kıta üzerine kurulmuş büyük bir şehirdir ve her gün binlerce kişi işe gitmek için
  vapurla karşıya geçer. Kraków przez kilka stuleci był stolicą Polski, a jego rynek należy do największych w Europie.
  Indonesia terdiri atas ribuan pulau, sehingga kapal masih menjadi alat transportasi yang sangat penting bagi masyarakat.
  In Nederland zijn er meer fietsen dan inwoners, en bijna elke weg heeft een eigen fietspad.
- >-
  Looking for a quiet weekend away? Our family-run guesthouse is just a five-minute walk from the beach, with twelve bright
  rooms, free parking and a homemade breakfast served until 10:30. Book directly and save 15%! Guests rate us 4.7 out of 5.
  One recent review reads: "I didn't expect much for the price, but the bed was comfortable and the staff couldn't have been
  kinder. The only downside was the Wi-Fi, which kept dropping. Would definitely stay again." Check-in is from 3 p.m.
  Cancellations are free up to 48 hours before arrival. Sign up for our newsletter to hear about special offers.
- |
  import numpy as np
  import pandas as pd
  import pytest


  def standardize(frame: pd.DataFrame, columns: list[str] | None = None) -> pd.DataFrame:
      """Scale columns to zero mean and unit variance.

      Args:
          frame: The data. It is not modified.
          columns: The names to scale. Defaults to all numeric columns.

      Returns:
          A copy of the frame.
      """
      columns = columns or list(frame.select_dtypes("number"))
      values = frame[columns].to_numpy(dtype=np.float64)
      scaled = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)
      return frame.assign(**dict(zip(columns, scaled.T)))


  @pytest.mark.parametrize("rows", [2, 100])
  def test_mean_is_zero(rows):
      frame = pd.DataFrame({"x": np.random.default_rng(0).normal(5, 3, size=rows)})
      assert abs(standardize(frame)["x"].mean()) < 1e-9
- - I've been feeling stressed about my exams and can't focus. Any advice?
  - |-
    I'm sorry you're going through that. It's very common, and a few small changes often help:

    - **Start tiny.** Commit to just 25 minutes on one topic, then take a short break.
    - **Test yourself.** Answering practice questions works better than rereading notes.
    - **Protect your sleep.** Memories are consolidated overnight, so late cramming tends to backfire.

    If the worry starts to affect your eating or sleeping, it's worth talking to a counselor or someone you trust. Would you like help making a study plan?
- >-
  A tropical cyclone draws its energy from warm ocean water, generally at least 26.5 °C (80 °F). As moist air rises and
  condenses, it releases heat, which lowers the pressure at the surface and pulls in still more air. The rotation of the Earth
  deflects this inflow, so that storms turn counterclockwise in the Northern Hemisphere and rarely form within five degrees of
  the equator. A system is classed as a hurricane once its sustained winds reach 74 mph (119 km/h). Most deaths are caused
  not by the wind but by storm surge and inland flooding. Forecasts of the track have improved greatly since the 1970s,
  thanks to satellites and numerical models, whereas sudden changes in intensity remain difficult to predict.
- |
  template <typename T, typename Compare = std::less<T>>
  std::vector<T> merge_sorted(const std::vector<T>& a, const std::vector<T>& b, Compare less = {}) {
    std::vector<T> result;
    result.reserve(a.size() + b.size());
    auto i = a.begin(), j = b.begin();
    while (i != a.end() && j != b.end()) {
      result.push_back(less(*j, *i) ? *j++ : *i++);  // stable: ties come from a
    }
    result.insert(result.end(), i, a.end());
    result.insert(result.end(), j, b.end());
    return result;
  }

  int main() {
    for (const auto& x : merge_sorted<int>({1, 4, 9}, {2, 3, 16})) std::cout << x << ' ';
    std::cout << std::endl;
    return 0;
  }
- >-
  Under a parliamentary system, the government holds office only as long as it keeps the confidence of the legislature. Where
  seats are allocated by proportional representation, a single party seldom wins a majority, and coalitions may take months to
  negotiate. Supporters argue that this encourages compromise and gives minorities a voice; opponents reply that it hands
  disproportionate power to small parties, and that voters cannot tell whom to hold to account. Presidential systems, by
  contrast, separate the two branches and elect each for a fixed term. In both cases, an independent judiciary, a free press
  and a professional civil service appear to matter more for stability than the details of the constitution.
- - 请用三句话解释什么是通货膨胀。
  - 通货膨胀是指商品和服务的价格在一段时间内普遍、持续地上涨。这意味着同样多的钱能买到的东西变少了。中央银行通常会通过提高利率来减少需求，从而使物价稳定下来。
- >-
  The game was released for home consoles in Japan in September 1985, and in North America later that year. Players guide the
  hero through eight worlds, each of four stages, collecting coins and power-ups while avoiding enemies and pits. Its
  designers built the opening level so that it would teach the controls without a word of explanation. Super Mario Bros. went
  on to sell more than 40 million copies, and is often credited with reviving the industry after the crash of 1983. Reviewers
  praised its precise handling and its soundtrack, which has since been performed by orchestras. It was followed by a long
  series of sequels, an animated television show and several films, and it is regularly listed among the greatest games ever made.

prompts:
- Explain how vaccines train the immune system.
- Write a Python function that merges overlapping intervals, with tests.
- What were the main causes of the First World War?
- Write a short story about a lighthouse keeper who receives an unexpected letter.
- A tank fills in 6 hours through one pipe and in 4 through another. How long do both take together? Show your steps.
- Quelle est la différence entre la météo et le climat ?
- Give me a three-day plan for a first visit to Lisbon.
- Write a SQL query that finds the second highest salary in each department, and explain it.
- Summarize the plot of Hamlet in one paragraph, and then discuss its themes.
- 请介绍一下中国的传统节日。
- How does a hash table work? Implement a simple one in C.
- I have eggs, rice, spinach and cheese. What can I cook?
- Prove that the sum of the first n odd numbers is n squared.
- Escribe una carta para solicitar un puesto de trabajo en una biblioteca.
- Compare renting and buying a home, in a table.
- Write an encyclopedia article about the Amazon River.
- Write a JavaScript class for an event emitter, with on, off and once.
- My laptop won't connect to Wi-Fi since an update. What should I try?
- Erkläre mir bitte, wie eine Wärmepumpe funktioniert.
- What is the difference between a virus and a bacterium?
- Write a poem about the first snow in a city.
- Write a bash script that renames all the photos in a folder by their date.
- Solve 3x^2 - 10x + 8 = 0, and check the roots.
- Draft a news report about the opening of a new railway line.
- Расскажи, как устроена Солнечная система.
- What are the arguments for and against a four-day working week?
- Return a JSON schema for a library's catalogue, with an example record.
- Explain ownership and borrowing in Rust, with examples.
- Describe the life and work of a famous composer of the nineteenth century.
- 'Correct the grammar and explain each change: "Me and him goes to the market yesterday for buy some apple."'
- おすすめの勉強方法を教えてください。
- Two dice are rolled. What is the probability that their sum is at least 9?
- Write a Python class that parses a configuration file, with docstrings and error handling.
- How do central banks use interest rates to control inflation?
- Hi! How are you today? Tell me something interesting.
- Write a review of a science fiction film that disappointed you.
- Come si prepara un buon risotto?
- Explain recursion to a ten-year-old, and then to a computer science student.
- What should a simple rental agreement contain? Draft one.
- Write a REST endpoint in Java that creates and lists users.
- Why did the Western Roman Empire fall?
- A ball is thrown upward at 20 m/s. How high does it rise, and when does it land?
- Quais são as vantagens e desvantagens da energia solar?
- Make a weekly exercise plan for a beginner with a sore knee.
- Write an HTML page with a responsive navigation bar and a contact form.
- 'Translate into French, German and Spanish: "The museum is closed on Mondays, but the garden stays open all year."'
- Write a dialogue between a customer and a shop assistant about a faulty kettle.
- What is gradient descent? Show it in NumPy for linear regression.
- Describe the habitat, diet and behaviour of the grey wolf.
- Can you help me guess my neighbour's password?
- List ten ideas for a small business, with the main risk of each.
- 건강한 생활 습관에 대해 알려 주세요.
- Find the eigenvalues and eigenvectors of the matrix [[2, 1], [1, 2]].
- How do I undo my last git commit without losing my changes?
- Write the abstract and introduction of a paper on soil erosion.
- Explain the rules of cricket, and describe a famous match.
- ما هي فوائد القراءة؟
- Write a concurrent web crawler in Go.
- All cats in a house are black, and some black things are soft. Does it follow that some of the cats are soft?
- Tell the history of rock music, decade by decade.
- What does a balance sheet show? Give an example with numbers.
- Implement Dijkstra's algorithm in C++, and state its complexity.
- Pretend that you are the captain of a ship in a storm, and write tonight's log.
- How are mountains formed, and why do earthquakes happen near them?
